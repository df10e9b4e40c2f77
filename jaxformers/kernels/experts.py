"""The product of each row with the matrices of its own experts, which lie one after another in one weight."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.matrices import Weight, as_matrix

_LARGEST_TILE, _USUAL_TILE = 256, 16


@functools.partial(jax.jit, static_argnames=("count", "implementation"))
def routed_linear(
    x: Float[Array, "rows inputs"],
    weight: Weight,
    chosen: Int[Array, "rows each"],
    *,
    count: int,
    implementation: Implementation | None = None,
) -> Float[Array, "rows each outputs"]:
    """`weight` holds `count` experts. A choice that is none of them gives zeros."""
    has_whole_panels = weight.shape[0] // count % as_matrix(weight).split_units[0] == 0
    native = functools.partial(calls.routed_linear, count=count) if has_whole_panels else None
    return dispatch(implementation, functools.partial(_reference, count=count), x, weight, chosen, native=native)


def _reference(x: Array, weight: Weight, chosen: Array, *, count: int) -> Array:
    """Each expert's rows are gathered into whole tiles. There is room for the most that any routing can need."""
    pairs, each = chosen.size, chosen.shape[1]
    tile = min(max(pairs // (2 * count), 1), _LARGEST_TILE) if isinstance(pairs, int) else _USUAL_TILE
    tiles = pairs if tile == 1 else pairs // tile + count

    is_own = chosen.reshape(pairs, 1) == jnp.arange(count, dtype=jnp.int32)[None]
    ranks = jnp.cumsum(is_own, 0, jnp.int32)
    sizes = (ranks[-1] + tile - 1) // tile
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    places = jnp.where(is_own, (ends - sizes)[None] * tile + ranks - 1, tiles * tile).min(1)
    owners = (jnp.arange(tiles, dtype=jnp.int32)[:, None] >= ends[None, :-1]).sum(1, jnp.int32)

    def multiply(one: tuple[Array, Array]) -> Array:
        return as_matrix(weight).multiply_part(*one, count)

    tiled = jnp.zeros((tiles * tile, x.shape[1]), x.dtype).at[places].set(jnp.repeat(x, each, 0), mode="drop")
    # Or a backward pass would keep a copy of an expert for every tile.
    y = jax.lax.map(jax.checkpoint(multiply), (tiled.reshape(tiles, tile, x.shape[1]), owners))
    return jax.lax.collapse(y, 0, 2).at[places.reshape(chosen.shape)].get(mode="fill", fill_value=0)
