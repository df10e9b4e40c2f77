"""Layers that hold weights: products, embedding tables and norms."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.matrices import Matrix
from jaxformers.kernels.norm import layer_norm
from jaxformers.layers.context import Context, Hook
from jaxformers.layers.sharding import Routes, Side, by_lines, look_up, product, routed_product
from jaxformers.layers.specs import NormSpec

# Room for the epsilon and for 16-bit activations.
_UNIT_TOLERANCE = 1e-3


def placeholder(*shape: int) -> nnx.Param:
    """A weight of known shape that takes no memory until the loader fills it."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Layout(NamedTuple):
    """For a product with several kinds of output. PyTorch orders them by kind, and we by head or group."""

    groups: int = 0
    kinds: tuple[int, ...] = ()
    """How many outputs are of each kind."""
    kernel: tuple[int, ...] = ()
    """Set for a convolution, whose weight PyTorch keeps as [outputs, channels, *kernel]."""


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
        layout: Layout = Layout(),  # noqa: B008
        experts: int = 0,
        exact: bool = False,
    ) -> None:
        """`sides` are those along which a mesh may split the weight, best first.

        With `experts`, the outputs are theirs, one after another.
        In a block, only an `exact` weight is neither quantized nor given a new adapter.
        """
        self.weight = placeholder(outputs, inputs)
        self.bias = placeholder(outputs) if bias else None
        self.activation, self.sides, self.layout, self.experts, self.exact = activation, sides, layout, experts, exact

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

    def routed(
        self, x: Float[Array, "batch length *each inputs"], chosen: Int[Array, "batch length active"], context: Context
    ) -> Float[Array, "batch length active outputs"]:
        """The outputs of each token's `chosen` experts, from one input for all of them or from one for each."""
        return context.tap(
            "output", self._routed_product(context.tap("input", x), Routes(chosen, self.experts), context)
        )

    def _routed_product(self, x: Array, routes: Routes, context: Context) -> Array:
        return routed_product(x, self.weight.get_value(), routes, self.sides, context)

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


class LayerScale(nnx.Module):
    def __init__(self, width: int, start: float) -> None:
        self.weight, self.start = placeholder(width), start

    def initial(self, name: str, shape: tuple[int, ...], key: Array) -> np.ndarray:
        return np.full(shape, self.start, np.float32)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return x * jnp.broadcast_to(self.weight.get_value(), x.shape)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, spec: NormSpec) -> None:
        self.weight = placeholder(width)
        self.bias = placeholder(width) if spec.bias else None
        self.spec = spec

    def initial(self, name: str, shape: tuple[int, ...], key: Array) -> np.ndarray | None:
        return np.full(shape, 1 - self.spec.offset, np.float32) if name == "weight" else None

    def __call__(
        self,
        x: Float[Array, "*rows width"],
        context: Context,
        residual: Float[Array, "*rows width"] | None = None,
        dtype: str | None = None,
        adds_after: bool = False,
    ) -> Float[Array, "*rows width"]:
        """A `residual` is added before the norm, or else after it."""
        spec = self.spec
        options = {"epsilon": spec.epsilon, "centres": not spec.rms, "offset": spec.offset, "adds_after": adds_after}
        norm = functools.partial(
            layer_norm, live=context.live, dtype=dtype, implementation=context.implementation, **options
        )
        bias = None if self.bias is None else self.bias.get_value()
        return by_lines(norm, context.mesh, x)(x, self.weight.get_value(), bias, residual)

    def has_produced(self, x: Float[Array, "*rows width"]) -> Bool[Array, ""]:
        """Whether every vector is one of this norm's results, which have unit size once its weights are undone."""
        scale = jnp.broadcast_to(self.weight.get_value() + self.spec.offset, x.shape)
        bias = 0 if self.bias is None else jnp.broadcast_to(self.bias.get_value(), x.shape)
        plain = (x - bias) / jnp.where(scale == 0, 1, scale)
        fits = jnp.abs(jnp.square(plain).mean(-1) - 1) < _UNIT_TOLERANCE
        if not self.spec.rms:
            fits &= jnp.abs(plain.mean(-1)) < _UNIT_TOLERANCE
        return (fits | (x == 0).all(-1)).all()  # A model's outputs are zero at padding.
