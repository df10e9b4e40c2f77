"""The cache's pools of pages and states: how large they are, making them, and copying pages."""

import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from jaxformers.batching.packing import tokens_per_batch
from jaxformers.decoding.options import MOST_BEAMS
from jaxformers.decoding.page_allocator import PageAllocator
from jaxformers.decoding.page_tables import PageTables
from jaxformers.decoding.scheduler import Limits, Scheduler
from jaxformers.decoding.state_slots import StateSlots
from jaxformers.kernels.device import accelerator_bytes, on_accelerator
from jaxformers.kernels.pages import PAGE_TOKENS, Pages
from jaxformers.layers.paged_cache import Memory, memory_specs
from jaxformers.layers.sharding import as_returned, axis_size, on_shards, pages_spec, states_spec
from jaxformers.models.forward import activation_types, last_stack
from jaxformers.models.model import Model
from jaxformers.models.weights import is_quantized
from jaxformers.programs.program import donating

_BUDGET_BYTES = 2 * 10**9
# One request cannot take turns with itself, so on a CPU it may pass the default budget: up to this, or one window.
_LONE_BYTES = 4 * 10**9
# For the prefixes of ended sequences: at first, and once callers have come back for more.
_FIRST_KEPT_BYTES, _KEPT_BYTES = 64 * 10**6, 512 * 10**6
# A step's page tables have room for this many pages for each sequence, or for the longest text.
_USUAL_PAGES = 512
# For a draft's states, and those of a few prompts.
_FIRST_KEPT_SLOTS = 12


class Pool:
    """The sizes are for one shard of a mesh's "data" axis. Each has its own pages, and its own scheduler."""

    def __init__(self, model: Model, budget: int | None) -> None:
        """`budget` is in bytes."""
        self._mesh, self.shards = model.mesh, axis_size(model.mesh, "data")
        spec = last_stack(model)[1].spec
        attentions, windows = spec.attentions, [attention.window for attention in spec.attentions]
        self._window = None if None in windows or not windows else max(filter(None, windows))
        # Pages count a text's tokens even where no layer has keys, as in a model that was cut to its first few.
        kv_heads, depth = (
            (attentions[0].kv_heads, attentions[0].depth) if attentions else (spec.blocks[0].mixer.kv_heads, 1)
        )
        self._shape = (max(len(attentions), 1), PAGE_TOKENS, kv_heads, 2, depth)
        self._stretching = [rotary for rotary in spec.rotaries if rotary.original_length]
        dtype = activation_types(model, in_pages=True).heads
        self._dtype = jnp.dtype("int16" if is_quantized(model) and dtype == "float32" else dtype)
        scale_bytes = 4 * (self._dtype == jnp.int16)
        self.page_bytes = math.prod(self._shape[:-1]) * (depth * self._dtype.itemsize + scale_bytes)

        has_source, tokens = model.decoder is not None, tokens_per_batch()
        media = model.backbone.spec.media
        self.longest = -(-max(model.config.max_length, media.tokens(media.shape) if media else 0) // PAGE_TOKENS)
        """The entries of one page table."""
        sequences = max(128 if has_source else 64, tokens // 32)
        shared = lone = budget or max(_BUDGET_BYTES, accelerator_bytes() // 4 * self.shards)
        if budget is None and not on_accelerator():
            lone = max(shared, min(max(_LONE_BYTES, self.longest * self.page_bytes), _memory_bytes() // 2))
        self._state_shape = next(
            ((len(spec.delta_nets), one.kv_heads, one.state_size) for one in spec.delta_nets), None
        )
        self.slots = self.slot_bytes = 0
        if self._state_shape:  # States take up to half of the budget.
            self.slot_bytes = 4 * math.prod(self._state_shape)
            self.slots = min(max(shared // 2 // self.shards // self.slot_bytes, 2), 3 * max(sequences, MOST_BEAMS))
            shared, lone = (size - self.shards * self.slots * self.slot_bytes for size in (shared, lone))
        shared, lone = (max(size // self.shards // self.page_bytes, 1) for size in (shared, lone))
        self.count = min(lone, (MOST_BEAMS + sequences) * (self.longest + 1))
        kept = max(_KEPT_BYTES // self.shards // self.page_bytes, shared // 4)
        first_kept = _FIRST_KEPT_BYTES // self.shards // self.page_bytes if budget is None else kept
        if media:  # Its sources are given back once they are no longer wanted, and until then cost much to redo.
            first_kept = kept = max(kept, 3 * self.longest)
        self._kept = (self.count, self.count) if on_accelerator() else (min(first_kept, kept), kept)

        width = spec.width
        weights = sum(width * (4 * width + block.feed_forward.active_width) for block in spec.steps)
        # A product with a key or a value runs at about half the rate of one with a weight.
        keys_a_token = weights / max(sum(4 * attention.heads * attention.depth for attention in attentions), 1)
        entries = max(2 * self.longest, sequences * min(2 * self.longest, _USUAL_PAGES))
        self.limits = Limits(tokens, sequences, entries, min(shared, self.count), keys_a_token)

    def new_scheduler(self) -> Scheduler:
        allocator = PageAllocator(self.count, *self._kept)
        kept = (self.slots, self.slots) if on_accelerator() else (_FIRST_KEPT_SLOTS, self.slots // 2)
        states = StateSlots(PageAllocator(self.slots, *kept)) if self.slots else None
        tables = PageTables(allocator, PAGE_TOKENS, self._window, self.limits.tokens, states, self.horizon)
        return Scheduler(tables, self.limits)

    def horizon(self, prompt_length: int, length: int) -> int:
        """0 unless rotary positions follow a text's length."""
        return max((rotary.horizon(prompt_length, length) for rotary in self._stretching), default=0)

    def layout(self) -> Any:
        """The shapes, types and shardings of the memory."""
        shape = (self.shards * self.count, *self._shape)
        sharding = as_returned(self._mesh, pages_spec(self._mesh))
        stored: Any = jax.ShapeDtypeStruct(shape, self._dtype, sharding=sharding)
        scales: Any = jax.ShapeDtypeStruct(shape[:-1], jnp.float32, sharding=sharding)
        states: Any = None
        if self._state_shape:
            slots = (self.shards * self.slots, *self._state_shape)
            sharding = as_returned(self._mesh, states_spec(self._mesh))
            states = jax.ShapeDtypeStruct(slots, jnp.float32, sharding=sharding)
        return Memory._make((Pages(stored, scales if self._dtype == jnp.int16 else None), states))

    def new_memory(self) -> Memory:
        return _unwritten(self.layout(), self._mesh)


def _memory_bytes() -> int:
    """The system refuses to set aside more than it has, even if none of it is touched."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 0


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unwritten(layout: Memory, mesh: Mesh | None) -> Memory:
    def shard(whole: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(whole.sharding.shard_shape(whole.shape) if mesh else whole.shape, whole.dtype)

    def make() -> Memory:
        shards = jax.tree.map(shard, layout)
        # On a CPU, memory that nothing has written to is not resident. `jnp.empty` would write zeros.
        untouched = buffer_callback(lambda context, out: None, shards)
        return jax.lax.platform_dependent(cpu=untouched, default=lambda: jax.tree.map(jnp.zeros_like, shards))

    return on_shards(make, mesh, (), memory_specs(mesh))()


@donating("pages")
def copy_pages(pages: Pages, copies: Int[Array, "shards_times_room 2"], *, mesh: Mesh | None) -> Pages:
    """Each shard's `copies` are pairs of a page and where it goes, and then -1."""

    def copy_all(pages: Pages, copies: Array) -> Pages:
        def copy(number: Array, pool: Array) -> Array:
            # Without the barrier, XLA may read the page as it writes, which takes a copy of the whole pool.
            page, pool = jax.lax.optimization_barrier((pool[copies[number, 0]], pool))
            return jax.lax.dynamic_update_index_in_dim(pool, page, copies[number, 1], 0)

        count = (copies[:, 0] >= 0).sum(dtype=jnp.int32)
        return jax.tree.map(lambda pool: jax.lax.fori_loop(0, count, copy, pool), pages)

    spec = pages_spec(mesh)
    return on_shards(copy_all, mesh, (spec, P(spec[0])), spec)(pages, copies)
