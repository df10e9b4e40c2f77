"""Flash attention on Hopper's tensor cores, for 16-bit types.

A block takes 64 queries of one head and walks over the keys, while the next ones are copied in. It walks only from the
first tile that its queries may see to the last, so causal, windowed and packed rows skip what they hide.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxformers.errors import InputError
from jaxformers.kernels.attention_xla import keep_nan_in_its_row, part_of
from jaxformers.kernels.gpu import tiles
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD
from jaxformers.kernels.gpu.launch import launch, pipeline, shared, unravel
from jaxformers.kernels.gpu.padding import pad_to
from jaxformers.kernels.gpu.softmax import KEYS, Softmax, relative_bias, scores_of
from jaxformers.kernels.mask import Mask

_STAGES = 2
_FAR = 2**29


def attention(query: Array, key: Array, value: Array, mask: Mask, bias: Array | None, *, scale: float) -> Array:
    batch, queries, heads, depth = part_of(query, 0).shape
    if depth > DEEPEST_HEAD:
        raise InputError(
            f"The Pallas attention takes heads of depth up to {DEEPEST_HEAD}, not {depth}. Use implementation=None."
        )
    if not query.size or not key.size:
        return jnp.zeros((batch, queries, heads, depth), jnp.float32)
    key_value = jnp.stack(keep_nan_in_its_row(part_of(key, 1), part_of(value, 2), mask), 3)
    if query.ndim == 4:
        query = query.reshape(batch, queries, key.shape[2], -1, depth)
    query, key_value = (pad_to(x, KEYS, 1, 1, 16) for x in (query, key_value))
    length, kv_heads, parts, wide = query.shape[1:]

    query_rows = pad_to(jnp.maximum(mask.query_rows, -1), KEYS, value=-1)
    key_rows = pad_to(jnp.where(mask.key_rows >= 0, mask.key_rows, -2), KEYS, value=-2)
    numbers = (query_rows, pad_to(mask.query_indices, KEYS), key_rows, pad_to(mask.key_indices, KEYS))
    in_view = tiles_in_view(Mask(*numbers, mask.causal, mask.window))
    options: dict[str, Any] = {"group": heads // kv_heads, "parts": parts, "causal": mask.causal, "window": mask.window}
    out = launch(
        "attention",
        functools.partial(_body, scale=scale, **options),
        batch * heads * length // tiles.ROWS,
        jax.ShapeDtypeStruct((batch, length, heads * wide), query.dtype),
        jax.lax.collapse(query, 2),
        jax.lax.collapse(key_value, 2),
        *(x.ravel() for x in numbers),
        *in_view,
        None if bias is None else bias.ravel(),
        scratch=(
            shared((tiles.ROWS, wide), query.dtype),
            shared((_STAGES, KEYS, wide), query.dtype),
            shared((_STAGES, KEYS, wide), query.dtype),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ),
    )
    return out.reshape(batch, length, heads, wide)[:, :queries, :, :depth].astype(jnp.float32)


def tiles_in_view(mask: Mask) -> tuple[Int[Array, "batch query_tiles"], Int[Array, "batch query_tiles"]]:
    """For each tile of queries, the first tile of keys that it may see, and how many reach from there to the last."""

    def bounds(numbers: Array, rows: Array, new_axis: int) -> list[Array]:
        numbers, is_real = (x.reshape(len(x), -1, KEYS) for x in (numbers, rows >= 0))
        found = (numbers.min(-1, where=is_real, initial=_FAR), numbers.max(-1, where=is_real, initial=-_FAR))
        return [jnp.expand_dims(bound, new_axis) for bound in found]

    def differences(of_queries: Array, of_keys: Array) -> tuple[Array, Array]:
        """The least and the most, for each pair of tiles."""
        (low, high), (key_low, key_high) = bounds(of_queries, mask.query_rows, 2), bounds(of_keys, mask.key_rows, 1)
        return low - key_high, high - key_low

    least, most = differences(mask.query_rows, mask.key_rows)
    may_see = (least <= 0) & (most >= 0)
    least, most = differences(mask.query_indices, mask.key_indices)
    if mask.causal:
        may_see &= most >= 0
    if mask.window is not None:
        may_see &= (least < mask.window) & (most > -mask.window)
    first, from_end = (jax.lax.argmax(x, 2, jnp.int32) for x in (may_see, may_see[..., ::-1]))
    return first, jnp.where(may_see.any(2), may_see.shape[2] - from_end - first, 0)


def _body(block: Array, *refs: Any, scale: float, group: int, parts: int, causal: bool, window: int | None) -> None:
    queries, keys_values, query_rows, query_indices, key_rows, key_indices, firsts, counts, bias, out = refs[:10]
    query_tile, key_tiles, value_tiles, query_arrived, keys_arrived = refs[10:]
    depth = query_tile.shape[1]
    heads = out.shape[2] // depth
    line, kv_head, member, tile = unravel(block, heads // group, group, firsts.shape[1])
    head, own, first = kv_head * group + member, pl.ds(tile * tiles.ROWS, tiles.ROWS), firsts[line, tile]
    asking = line * queries.shape[1] + tile * tiles.ROWS + tiles.places(tiles.ROWS, KEYS)[0]
    own_rows, own_indices = tiles.gather(query_rows, asking), tiles.gather(query_indices, asking)

    def fetch(step: Array, stage: Array, arrived: Any) -> None:
        for part, into in enumerate((key_tiles, value_tiles)):
            found = keys_values.at[line, pl.ds((first + step) * KEYS, KEYS), pl.ds((2 * kv_head + part) * depth, depth)]
            plgpu.copy_gmem_to_smem(found, into.at[stage], arrived)

    def attend(step: Array, stage: Array, softmax: Softmax) -> Softmax:
        pl.when(step == 0)(lambda: plgpu.barrier_wait(query_arrived))
        keys = tiles.full(asking.shape, line * keys_values.shape[1] + (first + step) * KEYS, jnp.int32)
        shown = own_rows == tiles.gather(key_rows, keys, in_rows=True)
        distances = own_indices - tiles.gather(key_indices, keys, in_rows=True)
        if causal:
            shown &= distances >= 0
        if window is not None:
            shown &= (distances < window) & (distances > -window)
        scores = scores_of(query_tile, key_tiles.at[stage], scale, relative_bias(bias, heads, head, distances))
        return softmax.add(scores, shown, value_tiles.at[stage])

    count, found = counts[line, tile], queries.at[line, own, pl.ds((kv_head * parts + member) * depth, depth)]
    pl.when(count > 0)(lambda: plgpu.copy_gmem_to_smem(found, query_tile, query_arrived))
    softmax = pipeline(count, _STAGES, keys_arrived, fetch, attend, Softmax.empty(depth))
    query_tile[...] = softmax.average().astype(out.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(query_tile, out.at[line, own, pl.ds(head * depth, depth)])
    plgpu.wait_smem_to_gmem(0)
