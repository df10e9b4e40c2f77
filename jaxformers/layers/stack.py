"""From tokens to hidden states: the embeddings, then the blocks by their schedule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.positions import distance_buckets, sinusoids
from jaxformers.kernels.rotary import Rotation
from jaxformers.layers.block import Block, Past
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.cross_attention import Source
from jaxformers.layers.distances import DistanceTable
from jaxformers.layers.linear import Embedding, LayerNorm, Linear
from jaxformers.layers.media import Frames, Patches
from jaxformers.layers.module_list import ModuleList
from jaxformers.layers.paged_cache import PagedLayer, StateLayer
from jaxformers.layers.specs import PatchesSpec, StackSpec
from jaxformers.layers.stages import run_stage
from jaxformers.layers.tokens import Hidden, Kept, Places, Tokens


class Stack(nnx.Module):
    points = ("embeddings",)
    remat = False
    """Whether the backward pass recomputes each block's activations rather than keeping them."""

    def __init__(self, spec: StackSpec) -> None:
        width, narrow, heads = spec.width, spec.narrow_width or spec.width, spec.blocks[0].mixer.heads
        self.words: Any = Embedding(spec.vocab_size, narrow) if spec.vocab_size and not spec.reads_source else None
        kind: Any = Patches if isinstance(spec.media, PatchesSpec) else Frames
        self.media = kind(width, spec.media) if spec.media else None
        self.positions = Embedding(spec.learned_positions, narrow) if spec.learned_positions else None
        self.segments = Embedding(spec.segments, narrow) if spec.segments else None
        self.embedding_norm = LayerNorm(narrow, spec.norm) if spec.norm and spec.embedding_norm else None
        self.norm = LayerNorm(width if spec.norms_last else narrow, spec.norm) if spec.norm else None
        self.widening = Linear(narrow, width) if spec.narrow_width else None
        self.relative_bias = Embedding(spec.relative_bias.buckets, heads) if spec.relative_bias else None
        distances = next((one.distances for one in spec.attentions if one.distances), None)
        self.distances = DistanceTable(width, distances) if distances else None
        self.blocks: nnx.List[Block] = ModuleList([Block(width, block) for block in spec.blocks])
        self.pooler = Linear(width, width, "tanh") if spec.pooler else None
        self.spec = spec

    def __call__(
        self,
        tokens: Tokens,
        words: Embedding | None,
        past: Sequence[Past] | None,
        source: Source | None,
        context: Context,
        keep: Keep | None = None,
    ) -> tuple[Kept, tuple[Any, ...]]:
        """The last block's output, for all tokens or those that `keep` picks, and what each step keeps.

        What goes to generation's pools is not among that.
        """
        source_rows = None if source is None else source.rows
        cache = next((layer for layer in past or () if isinstance(layer, LayerCache)), None)
        x, places = run_stage(Stack.begin, context, self, tokens, words, cache, source_rows)
        present = []
        for step, index in enumerate(self.spec.schedule):
            own, read = None if past is None else past[step], None if source is None else source.layers[step]
            is_kept = keep is not None and step == len(self.spec.schedule) - 1
            function = functools.partial(_run_block, keep=keep) if is_kept else _run_block
            run: Callable[..., Any] = functools.partial(
                run_stage, function, context.at(f"blocks.{step}"), repeats=not is_kept
            )
            # What a hook keeps, or a layer writes to pages, could not leave a recomputed block.
            if self.remat and not context.has_hooks and past is None:
                run = jax.checkpoint(run)
            x, seen = run(self.blocks[index], x, places, own, read)
            if isinstance(own, PagedLayer | StateLayer):
                own.cache.memory = seen
            else:
                present.append(seen)
        return x, tuple(present)

    def begin(
        self,
        tokens: Tokens,
        words: Embedding | None,
        cache: LayerCache | None,
        source_rows: Int[Array, "batch slots"] | None,
        context: Context,
    ) -> tuple[Hidden, Places]:
        places = self.places(tokens, cache, context)
        if source_rows is not None:
            places = places._replace(source_mask=tokens.source_mask(source_rows))
        return self.embed(tokens, words, context), places

    def finish(self, x: Float[Array, "*rows width"], context: Context) -> Float[Array, "*rows width"]:
        """What follows the last block."""
        if self.spec.norms_last and self.norm is not None and not self.spec.norms_only_pooled:
            x = self.norm(x, context)
        return context.dropout(x, self.spec.last_dropout)

    def read(self, encoded: Hidden, rows: Int[Array, "batch slots"], context: Context) -> Source:
        """A decoder's keys and values for the encoder's last hidden states."""
        layers = []
        for step, index in enumerate(self.spec.schedule):
            cross: Any = self.blocks[index].cross_attention
            layers.append(cross.read(encoded, context.at(f"blocks.{step}.cross_attention")))
        return Source(rows, tuple(layers))

    def pooled(self, first: Float[Array, "rows width"], context: Context) -> Float[Array, "rows width"] | None:
        """The pooled output, if the family makes it of one vector a row."""
        if self.spec.norms_only_pooled and self.norm is not None:
            first = self.norm(first, context)
        if self.pooler is not None:
            return self.pooler(first, context.at("pooler"))
        return first if self.spec.pools_first else None

    def _looked_up(self, tokens: Tokens, words: Any, context: Context) -> Hidden:
        spec = self.spec
        x = words(tokens.ids, context) if tokens.embeds is None else tokens.embeds
        if spec.types_are_words and tokens.types is not None:
            x += words(tokens.types, context)
        if spec.word_scale != 1 and (tokens.embeds is None or spec.scales_embeds):
            dtype = str(words.weight.get_value().dtype)
            is_rounded = spec.rounds_word_scale and dtype in ("bfloat16", "float16")
            x *= float(jnp.dtype(dtype).type(spec.word_scale)) if is_rounded else spec.word_scale
        if spec.sinusoid_steps:
            x += sinusoids(tokens.positions, spec.width, spec.sinusoid_steps)
        if self.positions is not None:
            x += self.positions(tokens.positions, context)
        if self.segments is not None:
            x += self.segments(jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types, context)
        return x

    def embed(self, tokens: Tokens, words: Embedding | None, context: Context) -> Hidden:
        spec = self.spec
        if self.media is None:
            x = self._looked_up(tokens, words, context)
        else:
            x = self.media(tokens.media, self.positions, context.with_live(None).at("media"))
        if not spec.norms_last and self.norm is not None:
            x = self.norm(x, context)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, context)
        x = context.dropout(x, spec.dropout)
        if self.widening is not None:
            x = self.widening(x, context.at("widening"))
        if tokens.invalid is not None:
            # JAX clamps a bad index and carries on. NaN from here reaches every output and the cache.
            x = jnp.where(tokens.invalid[:, None, None], jnp.nan, x)
        return context.tap("embeddings", x)

    def places(self, tokens: Tokens, cache: LayerCache | None, context: Context) -> Places:
        places, rotaries = tokens.places(None if cache is None else cache.keys.shape[1]), self.spec.rotaries
        lengths = tokens.row_lengths() if any(rotary.original_length for rotary in rotaries) else None
        rotations = {rotary: Rotation.at(tokens.positions, rotary, lengths) for rotary in rotaries}
        bias = None
        if self.relative_bias is not None and (relative := self.spec.relative_bias) is not None:
            buckets = distance_buckets(relative.buckets, relative.reach, self.spec.causal)
            bias = self.relative_bias(jnp.asarray(buckets), context).T
        distances = None if self.distances is None else self.distances(tokens.ids.shape[1], context)
        return places._replace(rotations=rotations, bias=bias, distances=distances)


def _run_block(
    block: Block,
    x: Hidden,
    places: Places,
    past: Past | None,
    source: LayerCache | None,
    context: Context,
    keep: Keep | None = None,
) -> tuple[Kept, Any]:
    """With what the block keeps, or else the memory that now holds it."""
    x, seen = block(x, places, past, context, source, keep)
    return x, past.cache.memory if isinstance(past, PagedLayer | StateLayer) else seen
