"""Multi-head self-attention."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.attention import attention, attention_weights, weighted_values
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Linear
from jaxformers.layers.sharding import by_heads
from jaxformers.layers.tokens import Tokens


class Attention(nnx.Module):
    points = ("query", "key", "value", "weights", "heads")

    def __init__(self, width: int, heads: int, scale: float, dropout: float) -> None:
        # One product gives all three, ordered [head, (query, key, value), depth], so that cutting its
        # outputs into equal parts cuts between heads.
        self.qkv = Linear(width, 3 * width, sides=("outputs",))
        self.out = Linear(width, width, sides=("inputs", "outputs"))
        self.heads, self.scale, self.dropout = heads, scale, dropout

    def __call__(
        self, x: Float[Array, "batch length width"], tokens: Tokens, past: LayerCache | None, context: Context
    ) -> tuple[Float[Array, "batch length width"], LayerCache]:
        """Attend, and also return the keys and values attended to: `past` with the new ones written in."""
        batch, length, width = x.shape
        qkv = self.qkv(x, context).reshape(batch, length, self.heads, 3, width // self.heads)
        query, key, value = (context.tap(self, self.points[i], qkv[:, :, :, i]) for i in range(3))
        seen = LayerCache(key, value)
        if past is not None and tokens.slots is not None:
            seen = by_heads(_remember, context.mesh, batch)((past, seen), tokens.slots)

        if context.is_hooked(self, "weights") or context.drops(self.dropout):
            # A fused kernel never holds the weights, so they are spelt out when something needs them.
            weights = attention_weights(query, seen.keys, tokens.visible, self.scale)
            weights = context.tap(self, "weights", context.dropout(weights, self.dropout))
            heads = weighted_values(weights, seen.values)
        else:
            options = {"dtype": str(self.qkv.weight.get_value().dtype), "implementation": context.implementation}
            attend = by_heads(lambda qkv, mask: attention(*qkv, mask, scale=self.scale, **options), context.mesh, batch)
            unchanged = [not context.is_hooked(self, point) for point in self.points[:3]]
            joined = (qkv if unchanged[0] else query, *((qkv, qkv) if past is None and all(unchanged) else seen))
            heads = attend(joined, tokens.visible)
        return self.out(context.tap(self, "heads", heads).reshape(x.shape), context), seen


def _remember(caches: tuple[LayerCache, LayerCache], slots: Array) -> LayerCache:
    past, new = caches
    return past.write(jnp.arange(len(slots))[:, None], slots, new)
