"""A mask as fused kernels want it. With tokens sorted by row and index, each query sees one unbroken span of keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.mask import Mask

_LAST = 2**31 - 1


class Sorted(NamedTuple):
    rows: Int[Array, "batch tokens"]
    indices: Int[Array, "batch tokens"]
    places: Int[Array, "batch tokens"]
    """Where each token was."""


def sort_tokens(rows: Int[Array, "batch tokens"], indices: Int[Array, "batch tokens"]) -> Sorted:
    """Padding goes last."""
    places = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    return Sorted(*jax.lax.sort((jnp.where(rows >= 0, rows, _LAST), indices, places), num_keys=2))


def take_tokens(
    x: Float[Array, "batch tokens heads depth"], places: Int[Array, "batch tokens"]
) -> Float[Array, "batch tokens heads depth"]:
    return jnp.take_along_axis(x, places[..., None, None], 1, mode="clip")


def key_spans(mask: Mask, keys: Sorted) -> tuple[Int[Array, "batch queries"], Int[Array, "batch queries"]]:
    """The first of the sorted keys that each query sees, and the one after its last. Not for beams."""
    own = mask.query_indices
    lowest, beyond = jnp.full_like(own, -_LAST), jnp.full_like(own, _LAST)
    if mask.window is not None:
        lowest, beyond = own - mask.window + 1, own + mask.window
    if mask.causal:
        beyond = own + 1
    return _count_before(keys, mask.query_rows, lowest), _count_before(keys, mask.query_rows, beyond)


def _count_before(keys: Sorted, rows: Array, indices: Array) -> Array:
    """A binary search for each pair. `searchsorted` takes one number, and 32 bits cannot hold both."""
    count, size = jnp.zeros_like(rows), keys.rows.shape[1]
    for bit in reversed(range(size.bit_length())):
        more = count + 2**bit
        row, index = (jnp.take_along_axis(x, more - 1, 1, mode="clip") for x in (keys.rows, keys.indices))
        is_before = (row < rows) | ((row == rows) & (index < indices))
        count = jnp.where((more <= size) & is_before, more, count)
    return count
