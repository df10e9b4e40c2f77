"""Layers that hold weights: products, embedding tables and norms."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.matrices import Matrix
from jaxformers.kernels.norm import layer_norm
from jaxformers.layers.context import Context, Hook
from jaxformers.layers.sharding import Side, by_lines, look_up, product

# Room for the epsilon and for 16-bit activations.
_UNIT_TOLERANCE = 1e-3


def placeholder(*shape: int) -> nnx.Param:
    """A weight of known shape that takes no memory until the loader fills it."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """`activation(x @ weight.T + bias)`. The weight is [outputs, inputs], as in PyTorch."""

    points = ("input", "output")

    def __init__(
        self,
        inputs: int,
        outputs: int,
        activation: str = "identity",
        *,
        bias: bool = True,
        sides: tuple[Side, ...] = (),
    ) -> None:
        """`sides` are those along which a mesh may split the weight, best first."""
        self.weight = placeholder(outputs, inputs)
        self.bias = placeholder(outputs) if bias else None
        self.activation, self.sides = activation, sides

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.weight.get_value(), Matrix)

    def __call__(
        self,
        x: Float[Array, "*rows inputs"],
        context: Context,
        before_activation: Hook | None = None,
        residual: Float[Array, "*rows outputs"] | None = None,
        dtype: str = "float32",
    ) -> Float[Array, "*rows outputs"]:
        """A `residual` is added to the output, by the product itself unless a hook comes between."""
        x = context.tap("input", x)
        if before_activation is not None:
            y = ACTIVATIONS[self.activation](before_activation(self._product(x, "identity", context)))
        elif context.is_hooked("output"):
            y = self._product(x, self.activation, context)
        else:
            return self._product(x, self.activation, context, residual, dtype)
        y = context.tap("output", y)
        return (y if residual is None else y + residual).astype(dtype)

    def _product(
        self, x: Array, activation: str, context: Context, residual: Array | None = None, dtype: str = "float32"
    ) -> Array:
        bias = None if self.bias is None else self.bias.get_value()
        return product(x, self.weight.get_value(), bias, activation, self.sides, context, residual, dtype)


class Embedding(nnx.Module):
    sides: tuple[Side, ...] = ("inputs", "panels")  # Vocabularies seldom divide evenly. Widths mostly do.

    def __init__(self, count: int, width: int) -> None:
        self.weight = placeholder(count, width)

    def __call__(self, ids: Int[Array, "*ids"], context: Context) -> Float[Array, "*ids width"]:
        return look_up(self.weight.get_value(), ids, self.sides, context)

    def project(
        self, x: Float[Array, "*rows width"], bias: Float[Array, " count"] | None, context: Context
    ) -> Float[Array, "*rows count"]:
        """The product of `x` with every row of the table."""
        return product(x, self.weight.get_value(), bias, "identity", self.sides, context)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, *, bias: bool = True, rms: bool = False) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width) if bias else None
        self.epsilon, self.rms = epsilon, rms

    def __call__(
        self,
        x: Float[Array, "*rows width"],
        context: Context,
        residual: Float[Array, "*rows width"] | None = None,
        dtype: str | None = None,
    ) -> Float[Array, "*rows width"]:
        options = {"epsilon": self.epsilon, "centres": not self.rms, "implementation": context.implementation}
        norm = functools.partial(layer_norm, live=context.live, dtype=dtype, **options)
        bias = None if self.bias is None else self.bias.get_value()
        return by_lines(norm, context.mesh, x)(x, self.weight.get_value(), bias, residual)

    def has_produced(self, x: Float[Array, "*rows width"]) -> Bool[Array, ""]:
        """Whether every vector is one of this norm's results, which have unit size once its weights are undone."""
        scale = jnp.broadcast_to(self.weight.get_value(), x.shape)
        bias = 0 if self.bias is None else jnp.broadcast_to(self.bias.get_value(), x.shape)
        plain = (x - bias) / jnp.where(scale == 0, 1, scale)
        fits = jnp.abs(jnp.square(plain).mean(-1) - 1) < _UNIT_TOLERANCE
        if not self.rms:
            fits &= jnp.abs(plain.mean(-1)) < _UNIT_TOLERANCE
        return (fits | (x == 0).all(-1)).all()  # A model's outputs are zero at padding.
