"""Flash attention on Hopper's tensor cores, for 16-bit types.

A block takes 64 queries of one head and walks over the keys 64 at a time, keeping a running softmax in float32,
while the next keys are copied in. It walks only from the first tile that its queries see to the last, so causal,
windowed and packed rows skip what they hide. Keys come transposed and weights pass through shared memory, since
those are the forms of product that the interpreter can check.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxformers.errors import InputError
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD
from jaxformers.kernels.gpu.launch import launch
from jaxformers.kernels.gpu.padding import pad_to
from jaxformers.kernels.gpu.spans import key_spans, sort_tokens, take_tokens
from jaxformers.kernels.mask import Mask

_TILE = 64
_STAGES = 2
# Finite, so that a row that has seen no key yet never subtracts infinity from itself.
_FLOOR = float(jnp.finfo(jnp.float32).min)


def attention(query: Array, key: Array, value: Array, mask: Mask, *, scale: float) -> Array:
    batch, queries, heads, depth = query.shape
    if depth > DEEPEST_HEAD:
        raise InputError(
            f"The Pallas attention takes heads of depth up to {DEEPEST_HEAD}, not {depth}. Use implementation=None."
        )
    if not query.size or not key.size:
        return jnp.zeros(query.shape, jnp.float32)
    dtype = query.dtype.name
    in_order = sort_tokens(mask.key_rows, mask.key_indices)
    key, value = take_tokens(key, in_order.places), take_tokens(value, in_order.places)
    q, k, v = (
        pad_to(x.transpose(order), _TILE, _TILE)
        for x, order in ((query, (0, 2, 1, 3)), (key, (0, 2, 3, 1)), (value, (0, 2, 1, 3)))
    )
    first, end = (pad_to(bound, _TILE) for bound in key_spans(mask, in_order))
    # A query sees a tile's key in some column if the tile starts within these. So the kernel needs no column numbers.
    columns = jnp.arange(_TILE, dtype=jnp.int32)[None, None]
    starts = [(bound[..., None] - columns).astype(jnp.float32) for bound in (first, end)]
    wide = q.shape[-1]
    scratch = (
        _shared((_TILE, wide), dtype),
        _shared((_STAGES, wide, _TILE), dtype),
        _shared((_STAGES, _TILE, wide), dtype),
        _shared((_TILE, _TILE), "float32"),
        _shared((_TILE, _TILE), "float32"),
        _shared((_TILE, _TILE), dtype),
        _shared((_TILE, wide), "float32"),
        plgpu.Barrier(num_arrivals=3),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )
    body, blocks = functools.partial(_body, scale=scale), batch * heads * q.shape[2] // _TILE
    result = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    out = launch(body, blocks, result, q, k, v, *starts, *tiles_in_view(first, end), scratch=scratch)
    return out[:, :, :queries, :depth].transpose(0, 2, 1, 3)


def _shared(shape: tuple[int, ...], dtype: str) -> Any:
    """Shared memory as the tensor cores read it: swizzled tiles of eight rows of 128 bytes."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=(tiling, plgpu.SwizzleTransform(128)))


def tiles_in_view(
    first: Int[Array, "batch queries"], end: Int[Array, "batch queries"]
) -> tuple[Int[Array, "batch query_tiles"], Int[Array, "batch query_tiles"]]:
    """For each tile of queries, the first tile of keys that it sees, and how many reach from there to the last."""
    first, end = (bound.reshape(len(bound), -1, _TILE) for bound in (first, end))
    sees = first < end
    after_last = (jnp.where(sees, end, 0).max(-1) + _TILE - 1) // _TILE
    first_tile = jnp.where(sees, first // _TILE, after_last[..., None]).min(-1)
    return first_tile, after_last - first_tile


def _product(left: Any, right: Any) -> Array:
    def multiply(total: Any) -> Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _across(per_query: Array, tile: Array) -> Array:
    return jax.lax.broadcast_in_dim(per_query, tile.shape, (0,))


def _body(block: Array, *refs: Any, scale: float) -> None:
    queries, keys, values, earliest, too_late, firsts, counts, out = refs[:8]
    query_tile, key_tiles, value_tiles, earliest_tile, too_late_tile, weight_tile, out_tile = refs[8:15]
    query_arrived, keys_arrived = refs[15:]
    heads, tiles = jnp.int32(queries.shape[1]), jnp.int32(firsts.shape[1])
    row_and_head, tile = jax.lax.div(block, tiles), jax.lax.rem(block, tiles)
    row, head = jax.lax.div(row_and_head, heads), jax.lax.rem(row_and_head, heads)
    key_head = jax.lax.div(head, jnp.int32(queries.shape[1] // keys.shape[1]))
    own, first, count = pl.ds(tile * _TILE, _TILE), firsts[row, tile], counts[row, tile]

    def fetch(step: Array) -> None:
        @pl.when(step < count)
        def _() -> None:
            stage, span = jax.lax.rem(step, jnp.int32(_STAGES)), pl.ds((first + step) * _TILE, _TILE)
            plgpu.copy_gmem_to_smem(keys.at[row, key_head, :, span], key_tiles.at[stage], keys_arrived.at[stage])
            plgpu.copy_gmem_to_smem(values.at[row, key_head, span], value_tiles.at[stage], keys_arrived.at[stage])

    def attend(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, mass, total = carry
        stage = jax.lax.rem(step, jnp.int32(_STAGES))
        plgpu.barrier_wait(keys_arrived.at[stage])
        scores = _product(query_tile, key_tiles.at[stage]) * scale
        start = ((first + step) * _TILE).astype(jnp.float32)
        shown = (earliest_tile[...] <= start) & (too_late_tile[...] > start)
        scores = jax.lax.select(shown, scores, jnp.full_like(scores, _FLOOR))
        peak = jnp.maximum(old_peak, scores.max(1))
        weights = jax.lax.select(shown, jnp.exp(scores - _across(peak, scores)), jnp.zeros_like(scores))
        decay = jnp.exp(old_peak - peak)
        weight_tile[...] = weights.astype(weight_tile.dtype)
        plgpu.commit_smem()
        total = total * _across(decay, total) + _product(weight_tile, value_tiles.at[stage])
        fetch(step + _STAGES)
        return peak, mass * decay + weights.sum(1), total

    plgpu.copy_gmem_to_smem(queries.at[row, head, own], query_tile, query_arrived)
    plgpu.copy_gmem_to_smem(earliest.at[row, own], earliest_tile, query_arrived)
    plgpu.copy_gmem_to_smem(too_late.at[row, own], too_late_tile, query_arrived)
    for step in range(_STAGES):
        fetch(jnp.int32(step))
    plgpu.barrier_wait(query_arrived)

    # A fresh accumulator gives zeros that are already spread over the threads as the loop's results will be.
    zeros = pl.run_scoped(lambda fresh: fresh[...], plgpu.ACC(out_tile.shape, jnp.float32))
    _, mass, total = jax.lax.fori_loop(jnp.int32(0), count, attend, (zeros.sum(1) + _FLOOR, zeros.sum(1), zeros))
    # The key at the peak weighs exactly 1, so this changes only a query that saw none, whose total is zero.
    out_tile[...] = total / _across(jnp.maximum(mass, 1.0), total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_tile, out.at[row, head, own])
    plgpu.wait_smem_to_gmem(0)
