"""Flash attention on Hopper's tensor cores, for 16-bit types.

A block takes 64 queries of one head and walks over the keys 64 at a time, keeping a running softmax in float32,
while the next keys are copied in. It walks only from the first tile that its mask shows to the last, so causal
and packed rows skip what they hide. Keys come transposed and weights pass through shared memory, since those
are the forms of product that the interpreter can check.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int

from jaxformers.errors import InputError
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD
from jaxformers.kernels.gpu.launch import launch
from jaxformers.kernels.gpu.padding import pad_to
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
    key, value = (jnp.repeat(x, heads // key.shape[2], 2) for x in (key, value))
    q, k, v = (
        pad_to(x.transpose(order), _TILE, _TILE)
        for x, order in ((query, (0, 2, 1, 3)), (key, (0, 2, 3, 1)), (value, (0, 2, 1, 3)))
    )
    visible = pad_to(mask.dense(), _TILE, _TILE)
    wide = q.shape[-1]
    scratch = (
        _shared((_TILE, wide), dtype),
        _shared((_STAGES, wide, _TILE), dtype),
        _shared((_STAGES, _TILE, wide), dtype),
        _shared((_STAGES, _TILE, _TILE), dtype),
        _shared((_TILE, _TILE), dtype),
        _shared((_TILE, wide), "float32"),
        plgpu.Barrier(num_arrivals=1),
        plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
    )
    body, blocks = functools.partial(_body, scale=scale), batch * heads * q.shape[2] // _TILE
    result = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    out = launch(body, blocks, result, q, k, v, visible.astype(dtype), *_tiles_in_view(visible), scratch=scratch)
    return out[:, :, :queries, :depth].transpose(0, 2, 1, 3)


def _shared(shape: tuple[int, ...], dtype: str) -> Any:
    """Shared memory as the tensor cores read it: swizzled tiles of eight rows of 128 bytes."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=(tiling, plgpu.SwizzleTransform(128)))


def _tiles_in_view(
    visible: Bool[Array, "batch queries keys"],
) -> tuple[Int[Array, "batch query_tiles"], Int[Array, "batch query_tiles"]]:
    """For each tile of queries, the first tile of keys that it sees, and how many reach from there to the last."""
    batch, queries, keys = visible.shape
    seen = visible.reshape(batch, queries // _TILE, _TILE, keys // _TILE, _TILE).any((2, 4))
    first, end = seen.argmax(-1), seen.shape[-1] - seen[..., ::-1].argmax(-1)
    return first.astype(jnp.int32), jnp.where(seen.any(-1), end - first, 0).astype(jnp.int32)


def _product(left: Any, right: Any) -> Array:
    def multiply(total: Any) -> Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _across(per_query: Array, tile: Array) -> Array:
    return jax.lax.broadcast_in_dim(per_query, tile.shape, (0,))


def _body(block: Array, *refs: Any, scale: float) -> None:
    queries, keys, values, visible, firsts, counts, out = refs[:7]
    query_tile, key_tiles, value_tiles, visible_tiles, weight_tile, out_tile, query_arrived, keys_arrived = refs[7:]
    heads, tiles = jnp.int32(queries.shape[1]), jnp.int32(firsts.shape[1])
    row_and_head, tile = jax.lax.div(block, tiles), jax.lax.rem(block, tiles)
    row, head = jax.lax.div(row_and_head, heads), jax.lax.rem(row_and_head, heads)
    own, first, count = pl.ds(tile * _TILE, _TILE), firsts[row, tile], counts[row, tile]

    def fetch(step: Array) -> None:
        @pl.when(step < count)
        def _() -> None:
            stage, span = jax.lax.rem(step, jnp.int32(_STAGES)), pl.ds((first + step) * _TILE, _TILE)
            plgpu.copy_gmem_to_smem(keys.at[row, head, :, span], key_tiles.at[stage], keys_arrived.at[stage])
            plgpu.copy_gmem_to_smem(values.at[row, head, span], value_tiles.at[stage], keys_arrived.at[stage])
            plgpu.copy_gmem_to_smem(visible.at[row, own, span], visible_tiles.at[stage], keys_arrived.at[stage])

    def attend(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, mass, total = carry
        stage = jax.lax.rem(step, jnp.int32(_STAGES))
        plgpu.barrier_wait(keys_arrived.at[stage])
        scores = _product(query_tile, key_tiles.at[stage]) * scale
        shown = visible_tiles[stage].astype(jnp.float32)
        scores = jax.lax.select(shown > 0, scores, jnp.full_like(scores, _FLOOR))
        peak = jnp.maximum(old_peak, scores.max(1))
        weights, decay = jnp.exp(scores - _across(peak, scores)) * shown, jnp.exp(old_peak - peak)
        weight_tile[...] = weights.astype(weight_tile.dtype)
        plgpu.commit_smem()  # Also orders the read of the mask before the copy that replaces it.
        total = total * _across(decay, total) + _product(weight_tile, value_tiles.at[stage])
        fetch(step + _STAGES)
        return peak, mass * decay + weights.sum(1), total

    plgpu.copy_gmem_to_smem(queries.at[row, head, own], query_tile, query_arrived)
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
