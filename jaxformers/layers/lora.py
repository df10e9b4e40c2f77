"""A product with a low-rank adapter beside it (Hu et al., 2021)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.linear import linear
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Linear


class LoraLinear(Linear):
    """Acts as if its weight were `weight + scale * lora_up @ lora_down`, which is never formed: it may be int8."""

    def __init__(
        self, base: Linear, down: Float[Array, "rank inputs"], up: Float[Array, "outputs rank"], scale: float
    ) -> None:
        _copy_attributes(base, self)
        self.lora_down, self.lora_up, self.scale = nnx.Param(down), nnx.Param(up), scale

    def _product(self, x: Array, activation: str, context: Context) -> Array:
        y = super()._product(x, "identity", context)
        narrow = self.scale * linear(x, self.lora_down.get_value(), implementation="xla")
        y += linear(narrow, self.lora_up.get_value(), implementation="xla")
        return ACTIVATIONS[activation](y)

    def merged(self) -> Linear:
        """Its weight is float32, whatever the base's type."""
        plain = Linear(0, 0, bias=self.bias is not None)
        _copy_attributes(self, plain, without=("lora_down", "lora_up", "scale"))
        weight = self.weight.get_value()
        up, down = (part.get_value().astype(jnp.float32) for part in (self.lora_up, self.lora_down))
        change = self.scale * jnp.dot(up, down, precision=jax.lax.Precision.HIGHEST)
        plain.weight = nnx.Param(weight.astype(jnp.float32) + change)
        return plain


def _copy_attributes(source: Linear, target: Linear, without: tuple[str, ...] = ()) -> None:
    for name, value in vars(source).items():
        if not name.startswith("_") and name not in without:
            setattr(target, name, value)


def has_lora(model: nnx.Module) -> bool:
    return any(isinstance(module, LoraLinear) for _, module in nnx.iter_modules(model))
