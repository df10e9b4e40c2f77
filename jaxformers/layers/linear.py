"""Layers that hold weights: products, embedding tables and norms."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.norm import layer_norm
from jaxformers.layers.context import Context
from jaxformers.layers.sharding import Side, by_lines, look_up, product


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

    def __call__(self, x: Float[Array, "*rows inputs"], context: Context) -> Float[Array, "*rows outputs"]:
        bias = None if self.bias is None else self.bias.get_value()
        y = product(context.tap("input", x), self.weight.get_value(), bias, self.activation, self.sides, context)
        return context.tap("output", y)


class Embedding(nnx.Module):
    sides: tuple[Side, ...] = ("inputs",)  # Vocabularies seldom divide evenly. Widths do.

    def __init__(self, count: int, width: int) -> None:
        self.weight = placeholder(count, width)

    def __call__(self, ids: Int[Array, "*ids"], context: Context) -> Float[Array, "*ids width"]:
        return look_up(self.weight.get_value(), ids, self.sides, context.mesh)

    def project(
        self, x: Float[Array, "*rows width"], bias: Float[Array, " count"] | None, context: Context
    ) -> Float[Array, "*rows count"]:
        """The product of `x` with every row of the table."""
        return product(x, self.weight.get_value(), bias, "identity", self.sides, context)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float, *, bias: bool = True) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width) if bias else None
        self.epsilon = epsilon

    def __call__(
        self,
        x: Float[Array, "*rows width"],
        context: Context,
        residual: Float[Array, "*rows width"] | None = None,
    ) -> Float[Array, "*rows width"]:
        norm = functools.partial(layer_norm, epsilon=self.epsilon, implementation=context.implementation)
        bias = jnp.zeros(x.shape[-1], jnp.float32) if self.bias is None else self.bias.get_value()
        return by_lines(norm, context.mesh, x)(x, self.weight.get_value(), bias, residual)
