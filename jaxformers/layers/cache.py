"""The keys and values of earlier tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import Sharding
from jaxtyping import Array, Float, Int


class LayerCache(NamedTuple):
    keys: Float[Array, "batch slots kv_heads depth"]
    values: Float[Array, "batch slots kv_heads depth"]

    def write(self, lines: Array, slots: Array, new: "LayerCache") -> "LayerCache":
        """Put each of `new`'s tokens at its line and slot. A slot out of range stores nothing."""
        keys, values = (
            stored.at[lines, slots].set(added, mode="drop", wrap_negative_indices=False)
            for stored, added in zip(self, new, strict=True)
        )
        return LayerCache(keys, values)


class Cache(NamedTuple):
    """A decoder's memory, from `model.init_cache`. It holds real tokens only: padding takes no slot."""

    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[1]


def empty_layer(shape: tuple[int, int, int, int], dtype: str, sharding: Sharding | None) -> LayerCache:
    # Two arrays, since one buffer cannot be donated twice.
    return LayerCache(jnp.zeros(shape, dtype, device=sharding), jnp.zeros(shape, dtype, device=sharding))
