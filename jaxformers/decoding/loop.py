"""The compiled loop of generation: some steps over a batch's state.

A prompt has one line of the cache whatever its beams. Token `t` of beam `b` is stored at slot
`t * beams + b`, the prompt's tokens as beam 0's, and each beam's mask picks out its own ancestors.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxformers.batching.running import FlatModel
from jaxformers.decoding.beams import extend_beams
from jaxformers.decoding.edits import Edits, over_beams
from jaxformers.decoding.rules import Rules
from jaxformers.decoding.search import Search, extend_single
from jaxformers.decoding.stopping import Spellings
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.cross_attention import Source
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import run, word_logits
from jaxformers.models.model import Model

Layers = tuple[LayerCache, ...]


@functools.partial(jax.jit, donate_argnames="cache")
def advance(
    flat: FlatModel,
    cache: Layers,
    source: Source | None,
    search: Search,
    rules: Rules,
    spellings: Spellings | None,
    edits: Edits,
    steps: Int[Array, ""],
    few: Int[Array, ""],
) -> tuple[Layers, Search]:
    """Add up to `steps` tokens to each unfinished prompt. It stops early once no more than `few` are unfinished."""
    model = flat.model
    extend = extend_beams if search.tokens.shape[1] > 1 else extend_single

    def unfinished(state: tuple[Array, Layers, Search]) -> Array:
        return (state[0] < steps) & ((~state[2].done).sum(dtype=jnp.int32) > few)

    def step(state: tuple[Array, Layers, Search]) -> tuple[Array, Layers, Search]:
        taken, cache, search = state
        logits, cache, search = _next_logits(model, cache, source, search, edits)
        return taken + 1, cache, extend(search, logits, rules, spellings)

    return jax.lax.while_loop(unfinished, step, (jnp.int32(0), cache, search))[1:]


def _next_logits(
    model: Model, cache: Layers, source: Source | None, search: Search, edits: Edits
) -> tuple[Array, Layers, Search]:
    """Feed each beam's newest token. The beams of one prompt go in side by side, as one short line."""
    prompts, beams, capacity = search.tokens.shape
    newest = jnp.broadcast_to(search.lengths[:, None] - 1, (prompts, beams))
    is_newest = (jnp.arange(capacity)[None, None] == newest[..., None]) & ~search.just_read[:, None, None]
    ancestry = jnp.where(is_newest, jnp.arange(beams, dtype=jnp.int32)[None, :, None], search.ancestry)
    rows = jnp.where(search.done | search.just_read, -1, jnp.arange(prompts, dtype=jnp.int32))
    tokens = Tokens(
        ids=jnp.take_along_axis(search.tokens, newest[..., None], -1, mode="clip")[..., 0],
        positions=newest + model.config.first_position,
        rows=jnp.broadcast_to(rows[:, None], newest.shape),
        indices=newest,
        row_count=prompts,
        ancestry=ancestry if beams > 1 else None,
    )
    hooks = over_beams(edits)
    result = run(model, tokens, cache=cache, source=source, select="last", hooks=hooks)
    hidden = jnp.where(search.just_read[:, None, None], search.last_hidden[:, None], result.hidden)
    search = search._replace(ancestry=ancestry, just_read=jnp.zeros_like(search.just_read))
    return word_logits(model, hidden, hooks=hooks), result.cache, search
