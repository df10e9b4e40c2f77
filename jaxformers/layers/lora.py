"""A product with a low-rank adapter beside it (Hu et al., 2021)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.linear import linear
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Linear
from jaxformers.layers.sharding import Routes, routed_product


@dataclass(frozen=True)
class LoraSpec:
    """One adapter for a whole product, or one for each kind of its outputs, such as queries, keys and values.

    Several lie one after another along the rank. A kind that has none has a rank of 0.
    """

    ranks: tuple[int, ...]
    scales: tuple[float, ...]
    dropout: float = 0.0
    kinds: tuple[int, ...] = ()
    """With several adapters: how many outputs of each kind follow one another, before the next head or group."""


class Replaced(nnx.Param):
    """A weight that an adapter brought whole, and that is therefore saved with it."""


class LoraLinear(Linear):
    """Acts as if its weight were `weight + scale * lora_up @ lora_down`, which is never formed: it may be quantized.

    DoRA (Liu et al., 2024) gives each row of that a length of its own. It is held here as a gain: that length over
    the row's. So no call needs the rows' lengths.
    """

    def __init__(
        self,
        base: Linear,
        down: Float[Array, "rank inputs"],
        up: Float[Array, "outputs rank"],
        spec: LoraSpec,
        gain: Float[Array, " outputs"] | None = None,
    ) -> None:
        _copy_attributes(base, self)
        self.lora_down, self.lora_up, self.spec = nnx.Param(down), nnx.Param(up), spec
        self.lora_gain = None if gain is None else nnx.Param(gain)

    def _product(
        self, x: Array, activation: str, context: Context, residual: Array | None = None, dtype: str = "float32"
    ) -> Array:
        y = super()._product(x, "identity", context)
        y += linear(self._narrow(x, context), self._scaled_up(), implementation="xla")
        if self.lora_gain is not None:
            bias = 0 if self.bias is None else jnp.broadcast_to(self.bias.get_value(), y.shape)
            y = (y - bias) * jnp.broadcast_to(self._gain(), y.shape) + bias
        y = ACTIVATIONS[activation](y)
        return (y if residual is None else y + residual).astype(dtype)

    def _routed_product(self, x: Array, routes: Routes, context: Context) -> Array:
        """The experts share the adapter's first matrix."""
        change = routed_product(self._narrow(x, context), self._scaled_up(), routes, (), context)
        return super()._routed_product(x, routes, context) + change

    def _narrow(self, x: Array, context: Context) -> Array:
        return linear(context.dropout(x, self.spec.dropout), self.lora_down.get_value(), implementation="xla")

    def _gain(self) -> Float[Array, " outputs"]:
        """One for a kind of output that has no adapter, in training too."""
        assert self.lora_gain is not None
        has_adapter = np.array(self.spec.ranks)[_kind_of_output(self.spec, len(self.lora_up.get_value()))] > 0
        return jnp.where(has_adapter, self.lora_gain.get_value().astype(jnp.float32), 1)

    def _scaled_up(self) -> Float[Array, "outputs rank"]:
        return scaled_up(self.lora_up.get_value(), self.spec)

    def merged(self) -> Linear:
        """Its weight is float32, whatever the base's type."""
        plain = Linear(0, 0, bias=self.bias is not None)
        _copy_attributes(self, plain, without=("lora_down", "lora_up", "lora_gain", "spec"))
        weight = self.adapted(self.weight.get_value().astype(jnp.float32))
        plain.weight = nnx.Param(weight if self.lora_gain is None else weight * self._gain()[:, None])
        return plain

    def adapted(self, weight: Float[Array, "outputs inputs"]) -> Float[Array, "outputs inputs"]:
        """`weight` with what the adapter adds, before any gain."""
        down = self.lora_down.get_value().astype(jnp.float32)
        return weight + jnp.dot(self._scaled_up(), down, precision=jax.lax.Precision.HIGHEST)


def scaled_up(up: Float[ArrayLike, "outputs rank"], spec: LoraSpec) -> Float[Array, "outputs rank"]:
    """Zero between an adapter and the other kinds of output, so that training keeps them apart too."""
    wide = jnp.asarray(up, jnp.float32)
    if not spec.kinds:
        return spec.scales[0] * wide
    by_kind = np.repeat(np.diag(np.array(spec.scales, np.float32)), spec.ranks, axis=1)
    return jnp.asarray(by_kind)[_kind_of_output(spec, len(wide))] * wide


def _kind_of_output(spec: LoraSpec, outputs: int) -> np.ndarray:
    kinds = spec.kinds or (1,)
    return np.resize(np.repeat(np.arange(len(kinds)), kinds), outputs)


def _copy_attributes(source: Linear, target: Linear, without: tuple[str, ...] = ()) -> None:
    for name, value in vars(source).items():
        if not name.startswith("_") and name not in without:
            setattr(target, name, value)


def has_lora(model: nnx.Module) -> bool:
    """An adapter of a table alone leaves no `LoraLinear`."""
    return any(isinstance(node, LoraLinear | Replaced) for _, node in nnx.iter_graph(model))
