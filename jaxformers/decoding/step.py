"""The programs: one step for prefill and decoding, sampling, and an encoder-decoder's pass over its sources."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxformers.batching.packing import Packed
from jaxformers.decoding.edits import Edits
from jaxformers.decoding.time_rules import TimeRules, ruled
from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.delta_rule_xla import Moves
from jaxformers.kernels.pages import PageMap
from jaxformers.kernels.sampling import sample
from jaxformers.layers.paged_cache import Memory, PagedCache, memory_specs
from jaxformers.layers.sharding import on_shards, pages_spec
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import encode, last_stack, run_step
from jaxformers.models.model import Model
from jaxformers.programs.program import Program, donating
from jaxformers.programs.signatures import FlatModel


def padded(count: int) -> int:
    """The next of 1, 8, 32, 64, 128... Native kernels skip the padding, so a few sizes are enough."""
    return count if count == 1 else 8 if count <= 8 else max(32, 1 << (count - 1).bit_length())


def edited_lines(count: int) -> int:
    return 1 << (count - 1).bit_length()


class StepInputs(NamedTuple):
    """The tokens lie flat, in one line for each shard of a mesh. Only for a user's edits has each sequence a line."""

    ids: Int[Array, "lines length"]
    own: PageMap
    source: PageMap | None
    """Each token sees all of its source, so its index here is the source's last."""
    selected: Int[Array, "lines rows"]
    """The tokens that get logits."""
    live: tuple[Int[Array, ""], Int[Array, ""]]
    """How many of the tokens, and of the selected, are not padding."""
    drawn: Int[Array, " room"] | None = None
    """The last step's tokens, which the host has not seen. An id of `-1 - row` stands for one of them."""
    moves: Moves | None = None
    """For recurrent layers."""
    horizons: Int[Array, "lines length"] | None = None
    times: TimeRules | None = None


@donating("memory")
def step(
    flat: FlatModel, memory: Memory, inputs: StepInputs, edits: Edits, *, spelled_out: bool
) -> tuple[Memory, Float[Array, "lines_times_rows vocab"]]:
    """Write the tokens' keys and values to their pages, and give the logits after the selected ones."""
    model, own = flat.model, inputs.own
    cache = _cache(model, memory, spelled_out)
    ids = inputs.ids
    if inputs.drawn is not None:
        ids = jnp.where(ids < 0, inputs.drawn.at[-1 - ids].get(mode="clip"), ids)
    tokens = Tokens(
        ids, own.indices + model.config.first_position, own.starts, own.indices, 1, horizons=inputs.horizons
    )
    layers = cache.layers(last_stack(model)[1].spec, own, inputs.source, inputs.moves)
    logits = run_step(model, tokens, layers, inputs.selected, inputs.live, edits)
    mesh, logits = model.mesh, jax.lax.collapse(logits, 0, 2)
    logits = logits if inputs.times is None else ruled(logits, inputs.times)
    return _placed_memory(mesh, cache.memory), _placed(mesh, logits, rows_spec(mesh))


@Program
def sample_step(
    logits: Array,
    scores: Array,
    changes: Array,
    settings: Array,
    allowed: Array | None,
    *,
    count: int,
    room: int | None,
    implementation: Implementation | None,
    mesh: Mesh | None,
) -> tuple[Array, Array, Array | None]:
    """`sample`, with each shard of "data" on its own rows. With `room`, also the next step's `drawn`."""
    run, rows = functools.partial(sample, count=count, implementation=implementation), rows_spec(mesh)
    ids, values = on_shards(run, mesh, (rows,) * 5, rows)(logits, scores, changes, settings, allowed)
    return ids, values, None if room is None else _placed(mesh, jnp.pad(ids[:, 0, 0], (0, room - len(ids))), P())


@donating("memory")
def encode_sources(
    flat: FlatModel, memory: Memory, packed: Packed, where: PageMap, edits: Edits, *, spelled_out: bool
) -> Memory:
    model = flat.model
    cache = _cache(model, memory, spelled_out)
    encode(model, packed.tokens(), cache.layers(last_stack(model)[1].spec, where), edits)
    return _placed_memory(model.mesh, cache.memory)


def _cache(model: Model, memory: Memory, spelled_out: bool) -> PagedCache:
    """An edit of attention's scores or weights reads the pages through XLA, which must then have written them."""
    is_short = model.decoder is not None or model.config.max_length <= 1024
    return PagedCache(memory, "xla" if spelled_out else model.implementation, is_short)


def rows_spec(mesh: Mesh | None) -> P:
    return P(pages_spec(mesh)[0])


def _placed_memory(mesh: Mesh | None, memory: Memory) -> Memory:
    return Memory._make(_placed(mesh, part, spec) for part, spec in zip(memory, memory_specs(mesh), strict=True))


def _placed(mesh: Mesh | None, arrays: Any, spec: P) -> Any:
    if mesh is None or arrays is None:
        return arrays
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, spec))
