"""Attention through a page table, for prefill and decoding alike. The XLA reference here defines its result."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxformers.kernels.attention_xla import (
    Joined,
    Keys,
    Queries,
    RelativeBias,
    bias_by_pair,
    part_of,
    products,
    weighted_values,
)
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD, PallasKernel
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages, read, write

# The reference gathers this many keys at a time, for a tile of one sequence's queries.
_KEYS, _TILE = 8 * PAGE_TOKENS, 32


@functools.partial(jax.jit, static_argnames=("scale", "window", "is_short", "implementation"))
def paged_attention(
    pages: Pages,
    layer: Int[Array, ""],
    query: Queries | Joined | None,
    key: Keys | Joined | None,
    value: Keys | Joined | None,
    where: PageMap,
    bias: RelativeBias | None = None,
    *,
    scale: float = 1.0,
    window: int | None = None,
    is_short: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Queries | None, Pages]:
    """Write each token's key and value, if given. Then each query, if given, attends to its sequence up to its index.

    The result is in float32, and zero for padding. With a `window`, a query sees only so many keys, and the pages
    before those are never read. `is_short` hints that sequences are too short to be worth splitting among cores.
    """
    reference = functools.partial(_reference, scale=scale, window=window)
    has_kernel = pages.stored.dtype in (jnp.float32, jnp.int16) and pages.stored.shape[-1] % 2 == 0
    native = functools.partial(calls.paged_attention, scale=scale, window=window) if has_kernel else None
    pallas, (kv_heads, _, depth) = None, pages.stored.shape[-3:]
    fits = pages.stored.dtype in (jnp.bfloat16, jnp.float16) and depth % 16 == 0 and depth <= DEEPEST_HEAD
    if fits and query is not None and part_of(query, 0).shape[2] <= 64 * kv_heads:
        pallas = PallasKernel("paged_attention", {"scale": scale, "window": window, "is_short": is_short})
    operands = (pages, layer, query, key, value, where, bias)
    return dispatch(implementation, reference, *operands, native=native, pallas=pallas)


def visible_keys(
    indices: Int[Array, "lines queries"], keys: Int[Array, "lines keys"], window: int | None
) -> Bool[Array, "lines queries keys"]:
    distances = indices[:, :, None] - keys[:, None]
    return (distances >= 0) if window is None else (distances >= 0) & (distances < window)


def _reference(
    pages: Pages,
    layer: Array,
    query: Array | None,
    key: Array | None,
    value: Array | None,
    where: PageMap,
    bias: Array | None,
    *,
    scale: float,
    window: int | None,
) -> tuple[Array | None, Pages]:
    query, key, value = (None if x is None else part_of(x, part) for part, x in enumerate((query, key, value)))
    if key is not None and value is not None:
        pages = write(pages, layer, key, value, where)
    if query is None:
        return None, pages

    queries, starts, indices = jax.lax.collapse(query, 0, 2), where.starts.ravel(), where.indices.ravel()
    count = len(starts)
    tokens = jnp.arange(count, dtype=jnp.int32)
    is_first = jnp.diff(starts, prepend=-1) != 0
    is_alone = is_first & (jnp.diff(starts, append=-1) != 0) & (starts >= 0)
    rank = tokens - jax.lax.cummax(jnp.where(is_first, tokens, 0))

    def attend_tiles(out: Array, begins_tile: Array, size: int, at_once: int) -> Array:
        """Only the tiles that there are, and for them only the keys that there are: both counts are data."""
        (firsts,) = jnp.nonzero(begins_tile, size=count + at_once, fill_value=count)

        def attend_some(turn: Array, out: Array) -> Array:
            members = jax.lax.dynamic_slice_in_dim(firsts, turn * at_once, at_once)[:, None] + tokens[None, :size]
            own_starts = starts.at[members].get(mode="fill", fill_value=-1)
            is_member = (own_starts >= 0) & (own_starts == own_starts[:, :1])
            own_indices = jnp.where(is_member, indices[members], -1)
            tiles = PageMap(where.table, own_starts[:, :1], own_indices)
            heads = _attend(pages, layer, queries[members], tiles, bias, scale, window)
            return out.at[jnp.where(is_member, members, count)].set(heads, mode="drop")

        return jax.lax.fori_loop(0, -(-begins_tile.sum(dtype=jnp.int32) // at_once), attend_some, out)

    # A decoding sequence has one query, which would leave a tile of prefill nearly empty.
    out = attend_tiles(jnp.zeros(queries.shape, jnp.float32), is_alone, 1, min(count, 64))
    if count > 1:
        size = min(count, _TILE)
        out = attend_tiles(out, (starts >= 0) & ~is_alone & (rank % size == 0), size, count // size)
    # The next write must wait for these reads, or XLA would copy the pool for it.
    return jax.lax.optimization_barrier((out.reshape(query.shape), pages))


def _attend(
    pages: Pages, layer: Array, query: Queries, tiles: PageMap, bias: Array | None, scale: float, window: int | None
) -> Queries:
    """A line is a tile, with one start. The softmax is updated for each block of keys."""
    last, floor = tiles.indices.max(-1), jnp.finfo(jnp.float32).min
    first = jnp.zeros_like(last) if window is None else jnp.maximum(tiles.indices[:, 0] - window + 1, 0)

    def add_block(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, total, sums = state
        keys = (first // _KEYS + turn)[:, None] * _KEYS + jnp.arange(_KEYS, dtype=jnp.int32)[None]
        chosen = tiles.table.at[tiles.starts + keys[:, ::PAGE_TOKENS] // PAGE_TOKENS].get(mode="clip")
        visible = visible_keys(tiles.indices, keys, window)
        key, value = read(pages, layer, chosen, visible.any(1))
        scores = products(query, key, scale, bias_by_pair(bias, tiles.indices[:, :, None] - keys[:, None]))
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(-1))
        weights, kept = jnp.exp(scores - new_best[..., None]), jnp.exp(best - new_best)
        sums = sums * kept.swapaxes(1, 2)[..., None] + weighted_values(weights, value)
        return new_best, total * kept + weights.sum(-1), sums

    by_head = (query.shape[0], query.shape[2], query.shape[1])
    start = (jnp.full(by_head, floor, jnp.float32), jnp.zeros(by_head, jnp.float32), jnp.zeros_like(query, jnp.float32))
    _, total, sums = jax.lax.fori_loop(0, (last // _KEYS - first // _KEYS).max() + 1, add_block, start)
    return sums / total.swapaxes(1, 2)[..., None]
