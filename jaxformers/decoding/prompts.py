"""Reading a batch of prompts into an empty cache: packed, on from a kept prefix, or side by side for a user's edits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.batching.packing import Packed, bucket, pack, tokens_per_batch
from jaxformers.batching.rows import make_rows
from jaxformers.batching.running import FlatModel
from jaxformers.decoding.edits import Editor, Edits
from jaxformers.decoding.loop import Layers
from jaxformers.decoding.prefixes import SHORTEST, Prefix, Prefixes
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.sharding import axis_size
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import empty_cache, run
from jaxformers.models.model import Model

Prompts = Sequence[Sequence[int]]


class Shape(NamedTuple):
    lines: int
    beams: int
    capacity: int


class Reading(NamedTuple):
    cache: Layers
    last_hidden: Float[np.ndarray, "lines width"]


def read_prompts(
    model: Model, flat: FlatModel, prompts: Prompts, shape: Shape, prefixes: Prefixes, editor: Editor | None
) -> Reading:
    if editor is not None:
        return _read_edited(model, flat, prompts, shape, editor)
    if (prefix := prefixes.best_for(prompts[0])) is not None:
        # A prompt's last token is always read, for its hidden state.
        starts = [min(prefix.shared_with(prompt), len(prompt) - 1) for prompt in prompts]
        longest_rest = max(len(prompt) - start for prompt, start in zip(prompts, starts, strict=True))
        if min(starts) >= SHORTEST and shape.lines * longest_rest < sum(map(len, prompts)):
            return _read_on(model, flat, prompts, shape, prefix, starts)
    return _read_packed(model, flat, prompts, shape)


def _read_packed(model: Model, flat: FlatModel, prompts: Prompts, shape: Shape) -> Reading:
    cache, last_hidden = _blank(model, shape)
    rows = make_rows(model.config, prompts)
    for packed, members, _ in pack(rows, model.config.max_length, shards=axis_size(model.mesh, "data")):
        hidden, present = _run_packed(flat, packed, {})
        line = np.where(packed.rows >= 0, members[packed.rows], -1).astype(np.int32)
        cache = stored(cache, line, packed.indices * shape.beams, present)
        last_hidden[members] = np.asarray(hidden)[: len(members)]
    return Reading(cache, last_hidden)


def _read_edited(model: Model, flat: FlatModel, prompts: Prompts, shape: Shape, editor: Editor) -> Reading:
    cache, last_hidden = _blank(model, shape)
    packed = side_by_side(model, prompts, shape.lines)
    length = packed.ids.shape[1]
    hidden, present = _run_packed(flat, packed, editor.edits(shape.lines, length, length))
    last_hidden[:] = np.asarray(hidden)[: shape.lines]
    return Reading(stored(cache, packed.rows, packed.indices * shape.beams, present), last_hidden)


def side_by_side(model: Model, prompts: Prompts, lines: int) -> Packed:
    """Each prompt has a line to itself, padded on the left, so that an edit finds its last token at the end."""
    length = max(bucket(max(map(len, prompts)), model.config.max_length), 4)
    ids, rows, indices = np.zeros((3, lines, length), np.int32)
    rows[:] = -1
    for line, prompt in enumerate(prompts):
        own = slice(length - len(prompt), None)
        ids[line, own], rows[line, own], indices[line, own] = prompt, line, range(len(prompt))
    return Packed(ids, indices + model.config.first_position, rows, indices, None)


def _read_on(
    model: Model, flat: FlatModel, prompts: Prompts, shape: Shape, prefix: Prefix, starts: list[int]
) -> Reading:
    """What follows each prompt's share of `prefix` is read in chunks of one size, which need only one program."""
    held = np.zeros(shape.lines, np.int32)
    held[: len(prompts)] = starts
    cache = tuple(_copied(layer, held, shape.capacity) for layer in prefix.layers)
    rests = [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]
    size = min(max(tokens_per_batch() // 4 // shape.lines, 16), shape.capacity)
    last_hidden = np.zeros((shape.lines, model.config.hidden_size), np.float32)
    for offset in range(0, max(map(len, rests)), size):
        ids = np.full((shape.lines, size), -1, np.int32)
        for line, rest in enumerate(rests):
            chunk = rest[offset : offset + size]
            ids[line, : len(chunk)] = chunk
        hidden, cache = _run_chunk(flat, cache, ids, held + np.int32(offset))
        last_hidden = np.where(ids[:, :1] >= 0, hidden, last_hidden)
    if shape.beams > 1:
        cache = tuple(_with_room_for_beams(layer, shape.beams) for layer in cache)
    return Reading(cache, last_hidden)


def _blank(model: Model, shape: Shape) -> Reading:
    cache = empty_cache(model, shape.lines, shape.capacity * shape.beams)
    return Reading(cache, np.zeros((shape.lines, model.config.hidden_size), np.float32))


def stored(cache: Layers, lines: np.ndarray, slots: np.ndarray, new: Layers) -> Layers:
    places = jax.device_put((lines, slots))
    return tuple(_store(layer, *places, own) for layer, own in zip(cache, new, strict=True))


@jax.jit
def _run_packed(flat: FlatModel, packed: Packed, edits: Edits) -> tuple[Float[Array, "rows width"], Layers]:
    """The last hidden state of each prompt, and the keys and values of all its tokens."""
    result = run(flat.model, packed.tokens(), select="last", hooks=edits)
    return result.selected, result.cache


@functools.partial(jax.jit, donate_argnames="cache")
def _run_chunk(
    flat: FlatModel, cache: Layers, ids: Int[Array, "lines length"], starts: Int[Array, " lines"]
) -> tuple[Float[Array, "lines width"], Layers]:
    """An id of -1 is padding."""
    model, (lines, length) = flat.model, ids.shape
    rows = jnp.where(ids >= 0, jnp.arange(lines, dtype=jnp.int32)[:, None], -1)
    indices = starts[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    tokens = Tokens(ids, indices + model.config.first_position, rows, indices, lines)
    result = run(model, tokens, cache=cache, select="last")
    return result.selected, result.cache


@functools.partial(jax.jit, donate_argnames="layer")
def _store(layer: LayerCache, lines: Array, slots: Array, new: LayerCache) -> LayerCache:
    return layer.write(lines, slots, new)


@functools.partial(jax.jit, static_argnames="capacity")
def _copied(layer: LayerCache, counts: Int[Array, " lines"], capacity: int) -> LayerCache:
    """For each of `counts`, a line that holds so many of the first slots of `layer`'s one line."""
    slots = jnp.arange(capacity, dtype=jnp.int32)
    kept = (slots[None] < counts[:, None])[..., None, None]
    return jax.tree.map(lambda x: jnp.where(kept, x.at[:, slots].get(mode="clip"), 0), layer)


@functools.partial(jax.jit, static_argnames="beams")
def _with_room_for_beams(layer: LayerCache, beams: int) -> LayerCache:
    after_each_slot = ((0, 0, 0), (0, beams - 1, beams - 1), (0, 0, 0), (0, 0, 0))
    return jax.tree.map(lambda x: jax.lax.pad(x, jnp.zeros((), x.dtype), after_each_slot), layer)
