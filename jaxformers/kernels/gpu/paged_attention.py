"""Attention through a page table on Hopper's tensor cores, for 16-bit types.

A tile's 64 rows are the query heads that share a key head, for as many consecutive tokens of a sequence as fit. So
a decoding step reads each key and value once. With few tokens, each sequence's keys are split among several blocks,
whose results are then weighed together.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxformers.kernels.attention_xla import part_of
from jaxformers.kernels.gpu import tiles
from jaxformers.kernels.gpu.launch import launch, pipeline, shared, unravel
from jaxformers.kernels.gpu.softmax import KEYS, Softmax, relative_bias, scores_of
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages, write

_STAGES = 3
_PAGES = KEYS // PAGE_TOKENS
_BLOCKS_WANTED, _MOST_SPLITS = 256, 16
# Blocks take every so-many-th token. A prime spreads the first tokens of a prompt's tiles over all of them.
_MOST_SLOTS = 521


def paged_attention(
    pages: Pages,
    layer: Array,
    query: Array,
    key: Array | None,
    value: Array | None,
    where: PageMap,
    bias: Array | None,
    *,
    scale: float,
    window: int | None,
    is_short: bool,
) -> tuple[Array, Pages]:
    if key is not None and value is not None:
        pages = write(pages, layer, part_of(key, 1), part_of(value, 2), where)
    shape, (_, layers, _, kv_heads, _, depth) = part_of(query, 0).shape, pages.stored.shape
    tokens, heads = where.starts.size, shape[2]
    splits = 1 if is_short else min(max(_BLOCKS_WANTED // (tokens * kv_heads), 1), _MOST_SPLITS)
    slots, group = min(tokens, _MOST_SLOTS), heads // kv_heads
    sizes: dict[str, Any] = {"layers": layers, "kv_heads": kv_heads, "group": group, "slots": slots, "splits": splits}
    result = jax.ShapeDtypeStruct((splits * tokens * heads * depth,), query.dtype if splits == 1 else jnp.float32)
    results = launch(
        "paged_attention",
        functools.partial(_body, scale=scale, window=window, **sizes),
        slots * kv_heads * splits,
        (result,) if splits == 1 else (result, result),
        pages.stored.reshape(-1, kv_heads * 2 * depth),
        *(x.ravel() for x in (layer, query, *where, _tile_sizes(where.starts.ravel(), tiles.ROWS // group))),
        None if bias is None else bias.ravel(),
        scratch=(
            shared((tiles.ROWS, depth), query.dtype),
            shared((_STAGES, KEYS, depth), query.dtype),
            shared((_STAGES, KEYS, depth), query.dtype),
            plgpu.Barrier(num_arrivals=2 * _PAGES, num_barriers=_STAGES),
        ),
    )
    out = results[0] if splits == 1 else _joined(*(jnp.split(x, splits) for x in results))
    return out.reshape(shape).astype(jnp.float32), pages


def _joined(parts: list[Array], log_masses: list[Array]) -> Array:
    """Element by element, since XLA would give each reduction a kernel of its own."""
    peak = functools.reduce(jnp.maximum, log_masses)
    shares = [jnp.exp2(log_mass - peak) for log_mass in log_masses]
    return functools.reduce(jnp.add, map(jnp.multiply, shares, parts)) / functools.reduce(jnp.add, shares)


def _tile_sizes(starts: Int[Array, " tokens"], most: int) -> Int[Array, " tokens"]:
    """How many tokens each tile holds, at its first token, and otherwise 0. Padding is tiled as a sequence is."""
    places = jnp.arange(len(starts), dtype=jnp.int32)
    first = jax.lax.cummax(jnp.where(jnp.diff(starts, prepend=-2) != 0, places, 0))
    last = jax.lax.cummin(jnp.where(jnp.diff(starts, append=-2) != 0, places, len(starts)), reverse=True)
    return jnp.where((places - first) % most == 0, jnp.minimum(last + 1 - places, most), 0)


def _body(
    block: Array,
    *refs: Any,
    scale: float,
    window: int | None,
    layers: int,
    kv_heads: int,
    group: int,
    slots: int,
    splits: int,
) -> None:
    pool, layer, queries, table, starts, indices, sizes, bias = refs[:8]
    *results, query_tile, key_tiles, value_tiles, arrived = refs[8:]
    slot, split, kv_head = unravel(block, splits, kv_heads)
    tokens, heads, depth = starts.shape[0], kv_heads * group, query_tile.shape[1]
    parts = queries.shape[0] // (tokens * kv_heads * depth)
    div = lambda x, y: jax.lax.div(x, jnp.int32(y))  # noqa: E731 (`//` would allow for negative numbers.)

    def attend_tile(token: Array, size: Array) -> None:
        def rows(columns: int) -> tuple[Array, Array, Array]:
            """Each row's token and its place in the group, and whether it is in use."""
            row = tiles.places(tiles.ROWS, columns)[0]
            later = div(row, group)
            return token + jnp.minimum(later, size - 1), row - later * group, later < size

        start, last = starts[token], indices[token + size - 1]
        first_page = 0 if window is None else div(jnp.maximum(indices[token] - window + 1, 0), PAGE_TOKENS)
        last_page = div(last, PAGE_TOKENS)
        key_tile_count = jnp.where(start < 0, 0, div(last_page - first_page, _PAGES) + 1)
        share = div(key_tile_count + splits - 1, splits)
        steps = jnp.maximum(jnp.minimum(share, key_tile_count - split * share), 0)
        first_page += split * share * _PAGES

        def fetch(step: Array, stage: Array, arrived: Any) -> None:
            found = [table[start + jnp.minimum(first_page + step * _PAGES + one, last_page)] for one in range(_PAGES)]
            for place, page in enumerate(found):
                stored = pl.ds((page * layers + layer[0]) * PAGE_TOKENS, PAGE_TOKENS)
                for part, into in enumerate((key_tiles, value_tiles)):
                    plgpu.copy_gmem_to_smem(
                        pool.at[stored, pl.ds((2 * kv_head + part) * depth, depth)],
                        into.at[stage, pl.ds(place * PAGE_TOKENS, PAGE_TOKENS)],
                        arrived,
                    )

        asking, member, _ = rows(depth)
        query_tile[...] = tiles.gather(queries, ((asking * kv_heads + kv_head) * parts + member) * depth, in_rows=True)
        plgpu.commit_smem()
        asking, member, _ = rows(8)
        own_index, own_head = tiles.gather(indices, asking).max(1), (kv_head * group + member).max(1)

        def attend(step: Array, stage: Array, softmax: Softmax) -> Softmax:
            first_key = (first_page + step * _PAGES) * PAGE_TOKENS

            @pl.when(first_key + KEYS > last + 1)
            def _() -> None:
                # What an earlier owner left in the last page may be NaN.
                is_written = first_key + tiles.places(KEYS, depth)[0] <= last
                value_tiles[stage] = jnp.where(is_written, value_tiles[stage], 0)
                plgpu.commit_smem()

            distances = tiles.across(own_index - first_key, KEYS) - tiles.places(tiles.ROWS, KEYS)[1]
            biases = relative_bias(bias, heads, tiles.across(own_head, KEYS), distances)
            scores = scores_of(query_tile, key_tiles.at[stage], scale, biases)
            shown = distances >= 0 if window is None else (distances >= 0) & (distances < window)
            return softmax.add(scores, shown, value_tiles.at[stage])

        softmax = pipeline(steps, _STAGES, arrived, fetch, attend, Softmax.empty(depth))
        owner, place, is_used = rows(depth)
        head = (split * tokens + owner) * heads + kv_head * group + place
        for into, result in zip(results, (softmax.average(), tiles.across(softmax.log_mass(), depth)), strict=False):
            tiles.scatter(into, jnp.where(is_used, head * depth, -1), result, in_rows=True)

    @pl.loop(jnp.int32(0), div(tokens - 1 - slot, slots) + 1)
    def _(turn: Array) -> None:
        token = slot + turn * slots
        size = sizes[token]
        pl.when(size > 0)(lambda: attend_tile(token, size))
