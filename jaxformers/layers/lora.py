"""A product with a low-rank adapter beside it (Hu et al., 2021)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.linear import linear
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Linear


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
    """Acts as if its weight were `weight + scale * lora_up @ lora_down`, which is never formed: it may be int8."""

    def __init__(
        self, base: Linear, down: Float[Array, "rank inputs"], up: Float[Array, "outputs rank"], spec: LoraSpec
    ) -> None:
        _copy_attributes(base, self)
        self.lora_down, self.lora_up, self.spec = nnx.Param(down), nnx.Param(up), spec

    def _product(
        self, x: Array, activation: str, context: Context, residual: Array | None = None, dtype: str = "float32"
    ) -> Array:
        y = super()._product(x, "identity", context)
        narrow = linear(context.dropout(x, self.spec.dropout), self.lora_down.get_value(), implementation="xla")
        y += linear(narrow, self._scaled_up(), implementation="xla")
        y = ACTIVATIONS[activation](y)
        return (y if residual is None else y + residual).astype(dtype)

    def _scaled_up(self) -> Float[Array, "outputs rank"]:
        """Zero between an adapter and the other kinds of output, so that training keeps them apart too."""
        spec, up = self.spec, self.lora_up.get_value().astype(jnp.float32)
        if not spec.kinds:
            return spec.scales[0] * up
        by_kind = np.repeat(np.diag(np.array(spec.scales, np.float32)), spec.ranks, axis=1)
        kind_of_output = np.resize(np.repeat(np.arange(len(spec.kinds)), spec.kinds), len(up))
        return jnp.asarray(by_kind)[kind_of_output] * up

    def merged(self) -> Linear:
        """Its weight is float32, whatever the base's type."""
        plain = Linear(0, 0, bias=self.bias is not None)
        _copy_attributes(self, plain, without=("lora_down", "lora_up", "spec"))
        down = self.lora_down.get_value().astype(jnp.float32)
        change = jnp.dot(self._scaled_up(), down, precision=jax.lax.Precision.HIGHEST)
        plain.weight = nnx.Param(self.weight.get_value().astype(jnp.float32) + change)
        return plain


def _copy_attributes(source: Linear, target: Linear, without: tuple[str, ...] = ()) -> None:
    for name, value in vars(source).items():
        if not name.startswith("_") and name not in without:
            setattr(target, name, value)


def has_lora(model: nnx.Module) -> bool:
    return any(isinstance(module, LoraLinear) for _, module in nnx.iter_modules(model))
