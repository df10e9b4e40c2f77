"""Transformer blocks, and the loop over them."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.attention import Attention
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.tokens import Tokens

Hidden = Float[Array, "batch length width"]


class FeedForward(nnx.Module):
    def __init__(self, width: int, inner: int, activation: str) -> None:
        self.up = Linear(width, inner, activation, sides=("outputs",))
        self.down = Linear(inner, width, sides=("inputs", "outputs"))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return self.down(self.up(x, context), context)


class Block(nnx.Module):
    """Attention, then a feed-forward layer, each with a norm and a residual connection."""

    points = ("input", "output")
    remat = False
    """Whether the backward pass recomputes this block's activations rather than keeping them."""

    def __init__(
        self, attention: Attention, feed_forward: FeedForward, width: int, epsilon: float, dropout: float
    ) -> None:
        self.attention, self.attention_norm = attention, LayerNorm(width, epsilon)
        self.feed_forward, self.feed_forward_norm = feed_forward, LayerNorm(width, epsilon)
        self.attended_dropout = self.dropout = dropout


class PostNormBlock(Block):
    """BERT's order: each sum is normalised."""

    def __call__(
        self, x: Hidden, tokens: Tokens, past: LayerCache | None, context: Context
    ) -> tuple[Hidden, LayerCache]:
        attended, seen = self.attention(x, tokens, past, context)
        x = self.attention_norm(context.dropout(attended, self.attended_dropout), context, residual=x)
        fed = self.feed_forward(x, context)
        return self.feed_forward_norm(context.dropout(fed, self.dropout), context, residual=x), seen


class PreNormBlock(Block):
    """GPT-2's and CTRL's order: each branch reads a normalised copy."""

    def __call__(
        self, x: Hidden, tokens: Tokens, past: LayerCache | None, context: Context
    ) -> tuple[Hidden, LayerCache]:
        attended, seen = self.attention(self.attention_norm(x, context), tokens, past, context)
        x = x + context.dropout(attended, self.attended_dropout)
        fed = self.feed_forward(self.feed_forward_norm(x, context), context)
        return x + context.dropout(fed, self.dropout), seen


def run_blocks(
    blocks: Iterable[PreNormBlock | PostNormBlock],
    x: Hidden,
    tokens: Tokens,
    past: Sequence[LayerCache] | None,
    context: Context,
) -> tuple[Hidden, tuple[LayerCache, ...]]:
    if tokens.invalid is not None:
        # JAX clamps a bad index and carries on. NaN from here reaches every output and the cache.
        x = jnp.where(tokens.invalid[:, None, None], jnp.nan, x)
    present = []
    for index, block in enumerate(blocks):
        run = functools.partial(block, tokens=tokens, past=None if past is None else past[index], context=context)
        # What a hook keeps could not leave a recomputed block.
        x, seen = (jax.checkpoint(run) if block.remat and not context.has_hooks else run)(
            context.tap(block, "input", x)
        )
        x = context.tap(block, "output", x)
        present.append(seen)
    return x, tuple(present)
