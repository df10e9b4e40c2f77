"""The two fills. They only move bits, so they see every type as integers of its width."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu.launch import TILE, check_type, launch
from jaxformers.kernels.gpu.padding import pad_to
from jaxformers.kernels.gpu.scatter import scatter


def _bits(x: Array) -> Array:
    return x.ravel().view(f"int{8 * x.dtype.itemsize}")


def strided_fill(x: Array, value: Array, stride: Array, count: Array) -> Array:
    check_type("strided_fill", x)
    if not x.size:
        return x

    def body(block: Array, tiles: Any, value: Any, stride: Any, count: Any, lanes: Any, out: Any) -> None:
        place = lanes[...] + block * TILE
        step = jnp.full(TILE, stride[0])
        turn = jax.lax.div(place, step)
        out[block] = jax.lax.select((turn * step == place) & (turn < count[0]), jnp.full(TILE, value[0]), tiles[block])

    # Vectors that meet in one operation must have elements of one width, and the places take 32 bits.
    bits = _bits(x)
    tiles = pad_to(bits.astype(jnp.int32), TILE).reshape(-1, TILE)
    operands = (tiles, _bits(value).astype(jnp.int32), stride[None], count[None], jnp.arange(TILE, dtype=jnp.int32))
    filled = launch("strided_fill", body, len(tiles), jax.ShapeDtypeStruct(tiles.shape, tiles.dtype), *operands)
    return filled.ravel()[: x.size].astype(bits.dtype).view(x.dtype).reshape(x.shape)


def indexed_fill(x: Array, value: Array, indices: Array) -> Array:
    check_type("indexed_fill", x)
    return scatter(_bits(x), indices, lambda _, value: value, _bits(value)).view(x.dtype).reshape(x.shape)
