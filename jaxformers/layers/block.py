"""A transformer block."""

from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.attention import Attention
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.specs import BlockSpec
from jaxformers.layers.tokens import Places

Hidden = Float[Array, "batch length width"]


class FeedForward(nnx.Module):
    def __init__(self, width: int, inner: int, activation: str) -> None:
        self.up = Linear(width, inner, activation, sides=("outputs",))
        self.down = Linear(inner, width, sides=("inputs", "outputs"))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        inner = self.up(x, context.at("up")).astype(context.compute_type)
        return self.down(inner, context.at("down"))


class Block(nnx.Module):
    """Attention, then a feed-forward layer, each with a norm and a residual connection."""

    points = ("input", "output")

    def __init__(self, width: int, spec: BlockSpec) -> None:
        self.attention = Attention(width, spec.attention)
        self.attention_norm = LayerNorm(width, spec.epsilon)
        self.feed_forward = FeedForward(width, spec.inner, spec.activation)
        self.feed_forward_norm = LayerNorm(width, spec.epsilon)
        self.spec = spec

    def __call__(
        self, x: Hidden, places: Places, past: LayerCache | None, context: Context
    ) -> tuple[Hidden, LayerCache]:
        def before(norm: LayerNorm, x: Hidden) -> Hidden:
            return norm(x, context) if self.spec.order == "pre" else x

        def after(norm: LayerNorm, x: Hidden, branch: Hidden, dropout: float) -> Hidden:
            branch = context.dropout(branch, dropout)
            return x + branch if self.spec.order == "pre" else norm(branch, context, residual=x)

        x = context.tap("input", x)
        attended, seen = self.attention(before(self.attention_norm, x), places, past, context.at("attention"))
        x = after(self.attention_norm, x, attended, self.spec.attended_dropout)
        fed = self.feed_forward(before(self.feed_forward_norm, x), context.at("feed_forward"))
        x = after(self.feed_forward_norm, x, fed, self.spec.fed_dropout)
        return context.tap("output", x), seen
