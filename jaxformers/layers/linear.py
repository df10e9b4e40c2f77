"""Layers that hold weights: products, embedding tables and norms."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.linear import linear, take_rows
from jaxformers.kernels.norm import layer_norm
from jaxformers.layers.context import Context


def placeholder(*shape: int) -> nnx.Param:
    """A weight of known shape that takes no memory until the loader fills it."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """`activation(x @ weight.T + bias)`. The weight is [outputs, inputs], as in PyTorch."""

    points = ("input", "output")

    def __init__(self, inputs: int, outputs: int, activation: str = "identity", *, bias: bool = True) -> None:
        self.weight = placeholder(outputs, inputs)
        self.bias = placeholder(outputs) if bias else None
        self.activation = activation

    def __call__(self, x: Float[Array, "*rows inputs"], context: Context) -> Float[Array, "*rows outputs"]:
        y = linear(
            context.tap(self, "input", x),
            self.weight.get_value(),
            None if self.bias is None else self.bias.get_value(),
            activation=self.activation,
            implementation=context.implementation,
        )
        return context.tap(self, "output", y)


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int) -> None:
        self.weight = placeholder(count, width)

    def __call__(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
        return take_rows(self.weight.get_value(), ids)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width)
        self.epsilon = epsilon

    def __call__(
        self,
        x: Float[Array, "*rows width"],
        context: Context,
        residual: Float[Array, "*rows width"] | None = None,
    ) -> Float[Array, "*rows width"]:
        return layer_norm(
            x,
            self.weight.get_value(),
            self.bias.get_value(),
            residual,
            epsilon=self.epsilon,
            implementation=context.implementation,
        )
