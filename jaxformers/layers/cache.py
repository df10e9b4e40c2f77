"""What a direct call of a model keeps of earlier tokens: their keys and values, or a state."""

from typing import NamedTuple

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


class LayerState(NamedTuple):
    state: Float[Array, "batch kv_heads size"]


class Cache(NamedTuple):
    """A decoder's memory, from `model.init_cache`. It holds real tokens only: padding takes no slot."""

    layers: tuple[LayerCache | LayerState, ...]
    lengths: Int[Array, " batch"]

    @property
    def capacity(self) -> int:
        """States set no limit."""
        return next((layer.keys.shape[1] for layer in self.layers if isinstance(layer, LayerCache)), 2**30)
