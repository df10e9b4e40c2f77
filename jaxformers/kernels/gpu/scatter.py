"""Copying a flat array with a few places changed.

The places are sorted, so that each block copies one tile and then visits only its own. No two blocks write to
the same place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int, Shaped

from jaxformers.kernels.gpu.launch import TILE, launch
from jaxformers.kernels.gpu.padding import pad_to


def scatter(
    x: Shaped[Array, " size"],
    places: Int[Array, " places"],
    change: Callable[[Array, Array], Array],
    argument: Shaped[Array, " 1"],
) -> Shaped[Array, " size"]:
    """`x` with `change(x[place], argument)` at each of `places` that is inside it, once however often it is named."""
    if not x.size or not places.size:
        return x

    def body(block: Array, tiles: Any, places: Any, bounds: Any, argument: Any, out: Any) -> None:
        out[block] = tiles[block]

        @pl.loop(bounds[block], bounds[block + 1])
        def _(index: Array) -> None:
            place = places[index] - block * TILE
            out[block, place] = change(tiles[block, place], argument[0])

    tiles, places = pad_to(x, TILE).reshape(-1, TILE), jnp.sort(places)
    # Negative places come before the first bound, and those past the end fall in padding or after the last.
    bounds = jnp.searchsorted(places, jnp.arange(len(tiles) + 1, dtype=jnp.int32) * TILE, method="scan_unrolled")
    result = jax.ShapeDtypeStruct(tiles.shape, tiles.dtype)
    return launch("scatter", body, len(tiles), result, tiles, places, bounds, argument).ravel()[: x.size]
