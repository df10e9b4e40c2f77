"""A mixture of experts (Shazeer et al., 2017). A token runs only those that the router picks, and none is dropped."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.layers.context import Context
from jaxformers.layers.feed_forward import gated
from jaxformers.layers.linear import Layout, Linear
from jaxformers.layers.specs import ExpertsSpec
from jaxformers.layers.tokens import Hidden


class Experts(nnx.Module):
    """Each product holds all the experts' matrices as one, so it is quantized, saved and adapted like any other."""

    points = ("before_activation", "shares")

    def __init__(self, width: int, spec: ExpertsSpec) -> None:
        def stacked(inputs: int, kinds: tuple[int, ...]) -> Linear:
            layout = Layout(1, kinds * spec.count)
            return Linear(inputs, sum(layout.kinds), bias=False, sides=("outputs",), layout=layout, experts=spec.count)

        # Rounding the router would send tokens to other experts, and save almost nothing.
        self.router = Linear(width, spec.count, bias=False, exact=True)
        self.up, self.down = stacked(width, (spec.inner, spec.inner)), stacked(spec.inner, (width,))
        self.spec = spec

    def __call__(self, x: Hidden, context: Context, residual: Hidden | None = None) -> Hidden:
        spec, (shares, chosen) = self.spec, self._route(x, context)
        both = self.up.routed(x, chosen, context.at("up"))
        inner = gated(jax.lax.collapse(both, 2), spec.active, spec.activation, context)
        each = self.down.routed(inner.reshape(*chosen.shape, spec.inner), chosen, context.at("down"))
        # Spelled out, since on a CPU XLA would hand a reduction to its thread pool, which the kernels are using.
        total = functools.reduce(jnp.add, (each[:, :, at] * shares[:, :, at, None] for at in range(spec.active)))
        return total if residual is None else total + residual

    def _route(
        self, x: Hidden, context: Context
    ) -> tuple[Float[Array, "batch length active"], Int[Array, "batch length active"]]:
        logits = self.router(x, context.at("router"))
        best, chosen = jax.lax.top_k(logits, self.spec.active)
        among = best if self.spec.renormalizes else logits
        shares = jnp.exp(best - best[..., :1]) / jnp.exp(among - best[..., :1]).sum(-1, keepdims=True)
        if context.live is not None:
            is_live = jnp.arange(x.shape[0] * x.shape[1], dtype=jnp.int32) < context.live
            chosen = jnp.where(is_live.reshape(*x.shape[:2], 1), chosen, -1)
        return context.tap("shares", shares), chosen
