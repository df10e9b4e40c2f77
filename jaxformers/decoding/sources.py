"""Encoding a batch of sources once, into the keys and values that every step and beam of a decoder reads."""

import jax
import numpy as np

from jaxformers.batching.packing import Packed, pack
from jaxformers.batching.rows import make_rows
from jaxformers.batching.running import FlatModel
from jaxformers.decoding.edits import Editor, Edits
from jaxformers.decoding.loop import Layers
from jaxformers.decoding.prompts import Prompts, side_by_side, stored
from jaxformers.layers.cross_attention import Source
from jaxformers.layers.sharding import axis_size
from jaxformers.models.forward import empty_cache, encode
from jaxformers.models.model import Model

_FEWEST_SLOTS = 64


def slots_for(length: int) -> int:
    return max(_FEWEST_SLOTS, 2 ** (length - 1).bit_length())


def read_sources(model: Model, flat: FlatModel, sources: Prompts, lines: int, editor: Editor | None) -> Source:
    """Each source has a line of the result to itself."""
    lengths = np.zeros(lines, np.int32)
    lengths[: len(sources)] = list(map(len, sources))
    slots = slots_for(int(lengths.max()))
    layers = empty_cache(model, lines, slots)
    if editor is not None:
        packed = side_by_side(model, sources, lines)
        encoded = _encode(flat, packed, editor.source_edits(*packed.ids.shape))
        layers = stored(layers, packed.rows, packed.indices, encoded)
    else:
        rows = make_rows(model.config, sources)
        for packed, members, _ in pack(rows, model.config.max_length, shards=axis_size(model.mesh, "data")):
            line = np.where(packed.rows >= 0, members[packed.rows], -1).astype(np.int32)
            layers = stored(layers, line, packed.indices, _encode(flat, packed, {}))
    return Source(jax.device_put(np.where(np.arange(slots) < lengths[:, None], 0, -1).astype(np.int32)), layers)


@jax.jit
def _encode(flat: FlatModel, packed: Packed, edits: Edits) -> Layers:
    return encode(flat.model, packed.tokens(), edits).layers
