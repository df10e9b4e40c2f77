"""A transformer block."""

import functools
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.gating import gate, gated_by
from jaxformers.layers.attention import Attention
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.cross_attention import CrossAttention
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.paged_cache import PagedLayer
from jaxformers.layers.specs import BlockSpec
from jaxformers.layers.tokens import Places

Hidden = Float[Array, "batch length width"]
Kept = Float[Array, "lines kept width"]


def gate_groups(inner: int) -> int:
    """A gated product's outputs are ordered [group, (activated, plain), rest], so that a mesh cuts between groups."""
    return math.gcd(inner, 8)


class FeedForward(nnx.Module):
    points = ("before_activation",)

    def __init__(self, width: int, spec: BlockSpec) -> None:
        outputs, activation = (2 * spec.inner, "identity") if spec.gated else (spec.inner, spec.activation)
        self.up = Linear(width, outputs, activation, bias=spec.feed_forward_bias, sides=("outputs",))
        self.down = Linear(spec.inner, width, bias=spec.feed_forward_bias, sides=("inputs", "outputs"))
        self.spec = spec

    def __call__(self, x: Hidden, context: Context, residual: Hidden | None = None) -> Hidden:
        spec, hook = self.spec, context.hook("before_activation")
        inner = self.up(x, context.at("up"), None if spec.gated else hook, dtype=context.types.inner)
        if spec.gated and hook is not None:
            inner = gated_by(lambda half: ACTIVATIONS[spec.activation](hook(half)), inner, gate_groups(spec.inner))
        elif spec.gated:
            options = {"groups": gate_groups(spec.inner), "activation": spec.activation}
            inner = gate(inner.astype(jnp.float32), context.live, **options, implementation=context.elementwise)
        inner = context.dropout(inner, spec.inner_dropout).astype(context.types.inner)
        return self.down(inner, context.at("down"), residual=residual)


class Block(nnx.Module):
    """Attention, perhaps cross-attention, then a feed-forward layer, each with a norm and a residual connection."""

    points = ("input", "after_attention", "output")

    def __init__(self, width: int, spec: BlockSpec) -> None:
        norm = functools.partial(LayerNorm, width, spec.epsilon, bias=spec.norm_bias, rms=spec.rms_norm)
        self.attention = Attention(width, spec.attention)
        self.attention_norm = norm() if spec.norms_attention else None
        self.cross_attention = CrossAttention(width, spec.cross) if spec.cross else None
        self.cross_attention_norm = norm() if spec.cross else None
        self.feed_forward = FeedForward(width, spec)
        self.feed_forward_norm = norm()
        self.spec = spec

    def __call__(
        self,
        x: Hidden,
        places: Places,
        past: LayerCache | PagedLayer | None,
        context: Context,
        source: LayerCache | None = None,
        keep: Keep | None = None,
    ) -> tuple[Kept, LayerCache]:
        """`keep` picks the tokens that go on after attention, if not all do."""
        spec = self.spec

        def before(norm: LayerNorm | None, x: Hidden) -> Hidden:
            return x if norm is None or spec.order == "post" else norm(x, context, dtype=context.types.inner)

        def fused(norm: LayerNorm | None, x: Hidden, dropout: float) -> Hidden | None:
            """The residual, if a branch's last product can add it: neither a norm nor dropout comes between."""
            return x if (norm is None or spec.order == "pre") and not context.drops(dropout) else None

        def after(norm: LayerNorm | None, x: Hidden, branch: Hidden, dropout: float) -> Hidden:
            if fused(norm, x, dropout) is not None:
                return branch
            branch = context.dropout(branch, dropout)
            return x + branch if norm is None or spec.order == "pre" else norm(branch, context, residual=x)

        x = given = context.tap("input", x)
        norm, dropout = self.attention_norm, spec.attended_dropout
        read, inner = before(norm, x), context.at("attention")
        # Cross-attention's queries must stay in their places, so with it the tokens are picked afterwards.
        early, late = (keep, None) if self.cross_attention is None else (None, keep)
        if early is not None:
            x = given = early.pick(x)
            context = context.with_live(early.live)
        attended, seen = self.attention(read, places, past, inner, fused(norm, x, dropout), early)
        x = context.tap("after_attention", after(norm, x, attended, dropout))

        encoded = past.of_source() if isinstance(past, PagedLayer) else source
        if self.cross_attention is not None and encoded is not None:
            norm, inner = self.cross_attention_norm, context.at("cross_attention")
            attended = self.cross_attention(
                before(norm, x), encoded, places.source_mask, inner, fused(norm, x, dropout)
            )
            x = after(norm, x, attended, dropout)

        if late is not None:
            x, given, context = late.pick(x), late.pick(given), context.with_live(late.live)
        norm, dropout = self.feed_forward_norm, spec.fed_dropout
        read = before(norm, given if spec.parallel else x)
        fed = self.feed_forward(read, context.at("feed_forward"), fused(norm, x, dropout))
        return context.tap("output", after(norm, x, fed, dropout)), seen
