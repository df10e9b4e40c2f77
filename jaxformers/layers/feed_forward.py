"""The feed-forward layer, plain or gated."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.gating import gate, gated_by
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Layout, Linear
from jaxformers.layers.specs import FeedForwardSpec
from jaxformers.layers.tokens import Hidden


class FeedForward(nnx.Module):
    points = ("before_activation",)

    def __init__(self, width: int, spec: FeedForwardSpec) -> None:
        if spec.gated:
            # Ordered [group, (activated, plain), rest], so that a mesh cuts between groups.
            layout = Layout(math.gcd(spec.inner, 8), (spec.inner, spec.inner))
            self.up = Linear(width, 2 * spec.inner, bias=spec.bias, sides=("outputs",), layout=layout)
        else:
            self.up = Linear(width, spec.inner, spec.activation, bias=spec.bias, sides=("outputs",))
        self.down = Linear(spec.inner, width, bias=spec.out_bias, sides=("inputs", "outputs"))
        self.spec = spec

    def __call__(self, x: Hidden, context: Context, residual: Hidden | None = None) -> Hidden:
        spec = self.spec
        if spec.gated:
            both = self.up(x, context.at("up"), dtype=context.types.inner)
            inner = gated(both, self.up.layout.groups, spec.activation, context)
        else:
            inner = self.up(x, context.at("up"), context.hook("before_activation"), dtype=context.types.inner)
        inner = context.dropout(inner, spec.dropout).astype(context.types.inner)
        return self.down(inner, context.at("down"), residual=residual)


def gated(
    x: Float[Array, "batch length both"], groups: int, activation: str, context: Context
) -> Float[Array, "batch length inner"]:
    if (hook := context.hook("before_activation")) is not None:
        return gated_by(lambda half: ACTIVATIONS[activation](hook(half)), x, groups)
    options = {"groups": groups, "activation": activation, "implementation": context.elementwise}
    return gate(x.astype(jnp.float32), context.live, **options)
