"""Reading prompts and sources into keys and values: packed, side by side for a user's edits, or chunk by chunk."""

import functools
from collections.abc import Iterator, Sequence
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
from jaxformers.decoding.prefixes import Prefix
from jaxformers.layers.cache import resized
from jaxformers.layers.sharding import axis_size
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import empty_cache, encode, run
from jaxformers.models.model import Model

Prompts = Sequence[Sequence[int]]


class Reading(NamedTuple):
    """What one pass has made of some of the prompts."""

    layers: Layers
    owners: Int[np.ndarray, "lines length"]
    """The prompt that each token belongs to; -1 for padding."""
    indices: Int[np.ndarray, "lines length"]
    members: Int[np.ndarray, " rows"]
    last_hidden: Float[Array, "rows width"] | None
    """Its first entries are the members'. A source has none."""


def chunk_sizes() -> tuple[int, int]:
    """The tokens that are read between two steps of running texts, and a smaller size for what is left at the end."""
    return tokens_per_batch() // 4, tokens_per_batch() // 16


def read_whole(model: Model, flat: FlatModel, prompts: Prompts, editor: Editor | None, lines: int) -> Iterator[Reading]:
    """For an encoder-decoder, `prompts` are the sources. Edits see `lines` rows."""
    if editor is not None:
        packed = _side_by_side(model, prompts, lines)
        length = packed.ids.shape[1]
        edits = editor.edits(lines, length, length) if model.decoder is None else editor.source_edits(lines, length)
        layers, hidden = run_packed(flat, packed, edits)
        yield Reading(layers, packed.rows, packed.indices, np.arange(len(prompts)), hidden)
        return
    rows = make_rows(model.config, prompts)
    for packed, members, _ in pack(rows, model.config.max_length, shards=axis_size(model.mesh, "data")):
        layers, hidden = run_packed(flat, packed, {})
        yield Reading(layers, np.where(packed.rows >= 0, members[packed.rows], -1), packed.indices, members, hidden)


def _side_by_side(model: Model, prompts: Prompts, lines: int) -> Packed:
    """Each prompt has a line to itself, padded on the left, so that an edit finds its last token at the end."""
    length = max(bucket(max(map(len, prompts)), model.config.max_length), 4)
    ids, rows, indices = np.zeros((3, lines, length), np.int32)
    rows[:] = -1
    for line, prompt in enumerate(prompts):
        own = slice(length - len(prompt), None)
        ids[line, own], rows[line, own], indices[line, own] = prompt, line, range(len(prompt))
    return Packed(ids, indices + model.config.first_position, rows, indices, None)


class ChunkReader:
    """Reads one prompt into a line of its own, on from a kept prefix if there is one."""

    def __init__(self, model: Model, flat: FlatModel, prompt: Sequence[int], slots: int, prefix: Prefix | None) -> None:
        self._flat, self._prompt, self._slots = flat, prompt, slots
        if prefix is None:
            self._read, self._layers = 0, empty_cache(model, 1, slots)
        else:
            only = np.zeros(1, np.int32)
            self._read, self._layers = len(prefix.ids), tuple(resized(layer, only, slots, 1) for layer in prefix.layers)

    @property
    def is_done(self) -> bool:
        return self._read >= len(self._prompt)

    def read_chunk(self) -> int:
        """Returns the chunk's size."""
        large, small = chunk_sizes()
        size = small if len(self._prompt) - self._read <= 2 * small else large
        size = min(size, self._slots)
        chunk = self._prompt[self._read : self._read + size]
        ids = np.array([[*chunk, *[-1] * (size - len(chunk))]], np.int32)
        self._layers, self._hidden = run_chunk(self._flat, self._layers, ids, np.int32(self._read))
        self._read += len(chunk)
        return size

    def reading(self) -> Reading:
        indices = np.arange(self._slots, dtype=np.int32)[None]
        owners = np.where(indices < len(self._prompt), 0, -1)
        return Reading(self._layers, owners, indices, np.zeros(1, int), self._hidden)


@jax.jit
def run_packed(flat: FlatModel, packed: Packed, edits: Edits) -> tuple[Layers, Float[Array, "rows width"] | None]:
    model = flat.model
    if model.decoder is not None:
        return encode(model, packed.tokens(), edits).layers, None
    result = run(model, packed.tokens(), select="last", hooks=edits)
    return result.cache, result.selected


@functools.partial(jax.jit, donate_argnames="cache")
def run_chunk(
    flat: FlatModel, cache: Layers, ids: Int[Array, "1 length"], start: Int[Array, ""]
) -> tuple[Layers, Float[Array, "1 width"]]:
    """An id of -1 is padding."""
    model = flat.model
    indices = start + jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    tokens = Tokens(ids, indices + model.config.first_position, jnp.minimum(ids, 0), indices, 1)
    result = run(model, tokens, cache=cache, select="last")
    return result.cache, result.selected
