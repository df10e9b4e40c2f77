"""From tokens to hidden states: the embeddings, then the blocks by their schedule."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.layers.block import Block, Hidden
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm, Linear
from jaxformers.layers.specs import StackSpec
from jaxformers.layers.tokens import Tokens


class Stack(nnx.Module):
    remat = False
    """Whether the backward pass recomputes each block's activations rather than keeping them."""

    def __init__(self, spec: StackSpec) -> None:
        width = spec.width
        self.words = Embedding(spec.vocab_size, width)
        self.positions = Embedding(spec.learned_positions, width) if spec.learned_positions else None
        self.segments = Embedding(spec.segments, width) if spec.segments else None
        self.norm = LayerNorm(width, spec.epsilon)
        self.blocks = nnx.List([Block(width, block) for block in spec.blocks])
        self.pooler = Linear(width, width, "tanh") if spec.pooler else None
        self.spec = spec

    def __call__(
        self, tokens: Tokens, past: Sequence[LayerCache] | None, context: Context
    ) -> tuple[Hidden, tuple[LayerCache, ...]]:
        """The last hidden states, and the keys and values of each step."""
        x = self._embed(tokens, context)
        places = tokens.places(None if past is None else past[0].keys.shape[1])
        present = []
        for step, index in enumerate(self.spec.schedule):
            own_past = None if past is None else past[step]
            block: Callable[[Hidden], tuple[Hidden, LayerCache]] = functools.partial(
                self.blocks[index], places=places, past=own_past, context=context.at(f"blocks.{step}")
            )
            if self.remat and not context.has_hooks:  # What a hook keeps could not leave a recomputed block.
                block = jax.checkpoint(block)
            x, seen = block(x)
            present.append(seen)
        return self.finish(x, context), tuple(present)

    def finish(self, x: Float[Array, "*rows width"], context: Context) -> Float[Array, "*rows width"]:
        """What follows the last block."""
        return self.norm(x, context) if self.spec.norms_last else x

    def _embed(self, tokens: Tokens, context: Context) -> Hidden:
        spec = self.spec
        x = self.words(tokens.ids, context) if tokens.embeds is None else tokens.embeds
        if spec.types_are_words and tokens.types is not None:
            x += self.words(tokens.types, context)
        if spec.word_scale != 1:
            x *= spec.word_scale
        if self.positions is None:
            x += sinusoids(tokens.positions, spec.width)
        else:
            x += self.positions(tokens.positions, context)
        if self.segments is not None:
            x += self.segments(jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types, context)
        if not spec.norms_last:
            x = self.norm(x, context)
        x = context.dropout(x, spec.dropout)
        if tokens.invalid is not None:
            # JAX clamps a bad index and carries on. NaN from here reaches every output and the cache.
            x = jnp.where(tokens.invalid[:, None, None], jnp.nan, x)
        return x


def sinusoids(positions: Int[Array, "batch length"], width: int) -> Float[Array, "batch length width"]:
    """All sines, then all cosines. Computed, since weight decay would wear a stored table away."""
    rates = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = positions[..., None].astype(jnp.float32) * rates[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles[..., : width // 2])], -1)
