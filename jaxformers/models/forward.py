"""The way into a whole model. Calls, runners, training and probing use `run`, and generation `run_step`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxformers.kernels.compute_type import ComputeTypes, compute_types
from jaxformers.layers.block import Past
from jaxformers.layers.cache import LayerCache, LayerState
from jaxformers.layers.context import Context, Hook, Keep, module_name
from jaxformers.layers.cross_attention import Source
from jaxformers.layers.paged_cache import PagedLayer
from jaxformers.layers.pooling import pool, pool_at, pooled_tokens
from jaxformers.layers.sharding import heads_spec
from jaxformers.layers.specs import AttentionSpec
from jaxformers.layers.stack import Stack
from jaxformers.layers.stages import run_stage
from jaxformers.layers.tokens import Hidden, Tokens
from jaxformers.models.embedding import RecipeHead
from jaxformers.models.heads import Features, ProjectionHead, SequenceHead
from jaxformers.models.parts import Parts


class Pass(NamedTuple):
    """All that a pass can give. Whatever a compiled caller leaves unread, XLA does not compute."""

    hidden: Hidden
    selected: Float[Array, "rows width"] | None
    """One vector for each row, by the pooling that `select` names."""
    pooled: Float[Array, "rows width"] | None
    """The pooler's output for `selected` or else the first tokens, or the state at the family's own token."""
    outputs: dict[str, Array]
    """The head's, under the names that `Output` has for them."""
    cache: tuple[Any, ...]
    """What each step keeps: the given cache with the tokens written in, or else their keys and values alone."""
    encoded: Hidden | None
    """The encoder's last hidden states, if a source was encoded in this pass."""


def run(
    model: Parts,
    tokens: Tokens,
    *,
    cache: Sequence[LayerCache | LayerState] | None = None,
    source: Tokens | None = None,
    select: str | None = None,
    key: Array | None = None,
    hooks: Mapping[str, Hook] | None = None,
    one_row: bool = False,
    compute: str | None = None,
    reads_hidden: bool = True,
    skips_padding: bool = False,
) -> Pass:
    """Run `model` on `tokens`.

    Args:
        source: For an encoder-decoder, whose `tokens` are then the decoder's. Without it, `tokens` are the source,
            and the decoder is given them shifted right.
        select: A pooling, for a caller that wants hidden states and not the head's outputs.
        key: Turns dropout on.
        hooks: Functions of the activations that `activation_points` names.
        one_row: Whether the hooks see no batch axis.
        compute: The type of activations, if not the one that suits this platform.
        reads_hidden: False from a caller that wants only the head's outputs or the pooled vectors. Where those come
            from one token of each row, the others then stop after the last block's attention.
        skips_padding: Lets kernels leave anything in the padding after the last real token. Not for gradients.
    """
    types = ComputeTypes(compute, compute) if compute else activation_types(model)
    live = _live(tokens.rows) if skips_padding and model.decoder is None else None
    context = Context(model.implementation, model.mesh, types, key, hooks, live, one_row)
    name, stack = last_stack(model)
    given, encoded, read = tokens, None, None
    if model.decoder is not None:
        if source is None:
            source, given = tokens, tokens.shifted(model.config.decoder_start_token_id or 0)
        encoded, read = _encode(model, source, context)
    keep = None
    if not reads_hidden and (which := _only_token_read(model, select)):
        keep, tokens = pooled_tokens(tokens, which)
    x, present = stack(given, model.backbone.words, cache, read, context.at(name), keep)
    read_out = _read_out if select is None else functools.partial(_read_out, select=select)
    return Pass(*run_stage(read_out, context.with_live(None), model, x, tokens), present, encoded)


def _read_out(
    model: Parts, x: Hidden, tokens: Tokens, context: Context, select: str | None = None
) -> tuple[Hidden, Array | None, Array | None, dict[str, Array]]:
    """From the last block's output to the first four fields of a `Pass`."""
    stack = last_stack(model)[1]
    hidden = stack.finish(x, context)
    selected = pool(hidden, tokens.rows, tokens.row_count, select or "first")
    pooled = stack.pooled(selected, context.at("backbone"))
    if stack.spec.pooled_token is not None and tokens.embeds is None:
        pooled = pool_at(hidden, tokens, stack.spec.pooled_token)
    outputs = {}
    if model.head is not None and select is None:
        outputs = model.head(Features(hidden, pooled, tokens, model.backbone.words), context.at("head"))
    return hidden, selected if select else None, pooled, outputs


def _only_token_read(model: Parts, select: str | None) -> str | None:
    """Which one of each row's tokens gives the result, "first" or "last", if a single one does."""
    if model.mesh is not None or model.decoder is not None or model.backbone.spec.pooled_token is not None:
        return None
    reads: object = select
    if select is None and isinstance(model.head, RecipeHead) and len(model.head.recipe.poolings) == 1:
        (reads,) = model.head.recipe.poolings
    elif select is None and isinstance(model.head, SequenceHead):
        reads = "first" if model.head.reads == "pooler" else model.head.reads
    elif select is None and isinstance(model.head, ProjectionHead):
        reads = "first"
    return reads if reads in ("first", "last") else None


def run_step(
    model: Parts,
    tokens: Tokens,
    own: Sequence[Past],
    selected: Int[Array, "lines rows"],
    live: tuple[Int[Array, ""], Int[Array, ""]],
    hooks: Mapping[str, Hook],
) -> Float[Array, "lines rows vocab"]:
    """A step of generation: the logits after each line's `selected` tokens. `live` counts the tokens, and those."""

    def select(x: Array) -> Array:
        return jnp.take_along_axis(x, selected[..., None], 1, mode="clip")

    context = Context(
        model.implementation, model.mesh, activation_types(model, in_pages=True), hooks=hooks, live=live[0]
    )
    name, stack = last_stack(model)
    # The other tokens can stop after the last block's attention, unless a hook is to see them.
    keep = Keep(select, live[1]) if selected.size < tokens.ids.size and not hooks else None
    x, _ = stack(tokens, model.backbone.words, own, None, context.at(name), keep)
    hidden = stack.finish(x, context.with_live(live[1]) if keep else context)
    context = Context(model.implementation, model.mesh, hooks=hooks, live=live[1])
    return model.head.score(hidden if keep else select(hidden), model.backbone.words, context.at("head"))


def _live(rows: Int[Array, "lines length"]) -> Int[Array, ""]:
    """How many tokens there are up to the last real one."""
    return jnp.where(rows.ravel() >= 0, jnp.arange(rows.size, dtype=jnp.int32), 0).max() + 1


def encode(model: Parts, tokens: Tokens, into: Sequence[PagedLayer], hooks: Mapping[str, Hook]) -> None:
    """An encoder-decoder's first half, whose keys and values then serve every step."""
    types = activation_types(model, in_pages=True)
    context = Context(model.implementation, model.mesh, types, hooks=hooks, live=_live(tokens.rows))
    for layer, new in zip(into, _encode(model, tokens, context)[1].layers, strict=True):
        layer.write(new, context)


def _encode(model: Parts, tokens: Tokens, context: Context) -> tuple[Hidden, Source]:
    x, _ = model.backbone(tokens, model.backbone.words, None, None, context.at("backbone"))
    encoded = model.backbone.finish(x, context)
    return encoded, last_stack(model)[1].read(encoded, tokens.rows, context.at("decoder"))


def stacks(model: Parts) -> dict[str, Stack]:
    return {"backbone": model.backbone} | ({} if model.decoder is None else {"decoder": model.decoder})


def last_stack(model: Parts) -> tuple[str, Stack]:
    """The one that a head reads and a cache serves, with its name."""
    return stacks(model).popitem()


def word_logits(
    model: Parts,
    hidden: Float[Array, "*rows width"],
    *,
    finished: bool = True,
    hooks: Mapping[str, Hook] | None = None,
) -> Float[Array, "*rows vocab"]:
    """A language head's logits for chosen hidden states, which spares the rest of them.

    With `finished=False`, `hidden` is a block's output, which still needs whatever follows the last block, unless it
    can be seen to have had that.
    """
    context = Context(model.implementation, model.mesh, hooks=hooks)
    if not finished:
        stack = last_stack(model)[1]
        if stack.spec.norms_last and stack.norm is not None:
            hidden = jnp.where(stack.norm.has_produced(hidden), hidden, stack.finish(hidden, context))
    return model.head.score(hidden, model.backbone.words, context.at("head"))


def empty_cache(model: Parts, lines: int, slots: int) -> tuple[LayerCache | LayerState, ...]:
    by_line, _, by_head = heads_spec(model.mesh, lines)

    def zeros(shape: tuple[int, ...], dtype: str, spec: P) -> Array:
        return jnp.zeros(shape, dtype, device=NamedSharding(model.mesh, spec) if model.mesh else None)

    layers: list[LayerCache | LayerState] = []
    for mixer in (block.mixer for block in last_stack(model)[1].spec.steps):
        if isinstance(mixer, AttentionSpec):
            shape, dtype = (lines, slots, mixer.kv_heads, mixer.depth), activation_types(model).heads
            layers.append(LayerCache._make(zeros(shape, dtype, P(by_line, None, by_head)) for _ in range(2)))
        else:
            layers.append(LayerState(zeros((lines, mixer.kv_heads, mixer.state_size), "float32", P(by_line, by_head))))
    return tuple(layers)


def activation_types(model: Parts, *, in_pages: bool = False) -> ComputeTypes:
    # Not `model.dtype`: training may round the blocks' matrices and leave the word table as it is.
    weight = model.backbone.blocks[0].mixer.out.weight.get_value()
    return compute_types(str(weight.dtype), model.implementation, model.backbone.spec.causal, in_pages)


def activation_points(model: Parts) -> list[str]:
    """Every activation that a hook can reach: the way to a module, then one of its `points`."""
    return [
        f"{name}.{point}"
        for path, module in nnx.iter_modules(model)
        if path[:1] != ("vision",)
        for name in names_at_run(model, module_name(path))
        for point in getattr(module, "points", ())
    ]


def names_at_run(model: Parts, path: str) -> list[str]:
    """What a stored module is called each time that it runs. A block is named by its step in the schedule."""
    name, is_in_block, rest = path.partition(".blocks.")
    if not is_in_block:
        return [path]
    block, dot, inner = rest.partition(".")
    schedule = stacks(model)[name].spec.schedule
    return [f"{name}.blocks.{step}{dot}{inner}" for step, index in enumerate(schedule) if index == int(block)]
