"""A transformer block."""

import functools
import math

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.layers.attention import Attention
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context, Hook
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

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        spec = self.spec
        if spec.gated:
            groups = gate_groups(spec.inner)
            halves = self.up(x, context.at("up")).reshape(*x.shape[:2], groups, 2, spec.inner // groups)
            gate, plain = (jax.lax.collapse(halves[..., half, :], 2) for half in (0, 1))
            inner = ACTIVATIONS[spec.activation](context.tap("before_activation", gate)) * plain
        else:
            inner = self.up(x, context.at("up"), context.hook("before_activation"))
        inner = context.dropout(inner, spec.inner_dropout).astype(context.compute_type)
        return self.down(inner, context.at("down"))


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
        source: LayerCache | PagedLayer | None = None,
        keep: Hook | None = None,
    ) -> tuple[Kept, LayerCache]:
        """`keep` picks the tokens that go on after attention, if not all do."""

        def before(norm: LayerNorm | None, x: Hidden) -> Hidden:
            return x if norm is None or self.spec.order == "post" else norm(x, context)

        def after(norm: LayerNorm | None, x: Hidden, branch: Hidden, dropout: float) -> Hidden:
            branch = context.dropout(branch, dropout)
            return x + branch if norm is None or self.spec.order == "pre" else norm(branch, context, residual=x)

        x = given = context.tap("input", x)
        attended, seen = self.attention(before(self.attention_norm, x), places, past, context.at("attention"))
        x = context.tap("after_attention", after(self.attention_norm, x, attended, self.spec.attended_dropout))
        if self.cross_attention is not None and source is not None and places.source_mask is not None:
            asking = before(self.cross_attention_norm, x)
            attended = self.cross_attention(asking, source, places.source_mask, context.at("cross_attention"))
            x = after(self.cross_attention_norm, x, attended, self.spec.attended_dropout)
        if keep is not None:
            x, given = keep(x), keep(given)
        read = before(self.feed_forward_norm, given if self.spec.parallel else x)
        fed = self.feed_forward(read, context.at("feed_forward"))
        x = after(self.feed_forward_norm, x, fed, self.spec.fed_dropout)
        return context.tap("output", x), seen
