"""The keys and values of earlier tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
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


zeros = jax.jit(jnp.zeros, static_argnums=(0, 1))
"""Unlike `jnp.zeros` itself, it can be compiled ahead."""


def empty_like(layout: jax.ShapeDtypeStruct) -> Array:
    if layout.sharding is None:
        return zeros(layout.shape, layout.dtype)
    return jnp.zeros(layout.shape, layout.dtype, device=layout.sharding)


@functools.partial(jax.jit, donate_argnames="layer")
def written(layer: LayerCache, lines: Array, slots: Array, new: LayerCache) -> LayerCache:
    """`layer.write`, in place."""
    return layer.write(lines, slots, new)


@functools.partial(jax.jit, static_argnames=("slots", "stride"))
def resized(layer: LayerCache, lines: Int[Array, " lines"], slots: int, stride: int) -> LayerCache:
    """A copy of some lines, with every `stride`th slot, cut or padded to `slots`. A line out of range is zeros."""

    def resize(x: Array) -> Array:
        x = x[:, : slots * stride : stride].at[lines].get(mode="fill", fill_value=0)
        return jnp.pad(x, ((0, 0), (0, slots - x.shape[1]), (0, 0), (0, 0)))

    return jax.tree.map(resize, layer)
