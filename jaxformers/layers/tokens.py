"""A batch of tokens as the layers see it, whether it came padded, packed or one step at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformers.kernels.attention_xla import RelativeBias
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.rotary import Rotary, Rotation

Size = Any
"""An array's size: an int, or a symbol while a program is exported."""


Hidden = Float[Array, "batch length width"]
Kept = Float[Array, "lines kept width"]


class Places(NamedTuple):
    """Where tokens stand among the keys. It is worked out once, for all layers."""

    mask: Mask
    """Without causality or a window, which each layer takes from its spec."""
    slots: Int[Array, "batch length"] | None
    """Where in the cache each token's key and value go; -1 for nowhere."""
    rotations: Mapping[Rotary, Rotation] = {}
    bias: RelativeBias | None = None
    source_mask: Mask | None = None
    distances: Float[Array, "1 distances width"] | None = None


class Tokens(NamedTuple):
    ids: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    """What the model is told of each token's place. A family or a user may shift it."""
    rows: Int[Array, "batch length"]
    """The input row that each token belongs to; -1 for padding. A packed line holds several rows."""
    indices: Int[Array, "batch length"]
    """How many tokens of its row come before each. This, not the position, decides the mask and the cache slot."""
    row_count: Size
    types: Int[Array, "batch length"] | None = None
    embeds: Float[Array, "batch length width"] | None = None
    """Stands in for the word embeddings of `ids`."""
    invalid: Bool[Array, " batch"] | None = None
    """Lines with an id or position out of range, which must come out as NaN."""
    unpooled: Int[Array, "*each"] | int = 0
    """How many tokens at the start of each row are a prompt that an embedding leaves out: one count, or each row's."""
    one_row: bool = False
    """Whether it is certain that no line holds several rows."""
    horizons: Int[Array, "batch length"] | None = None
    """In generation: the length that a row counts as having, until a token's own position passes it."""
    unseen: Bool[Array, "batch length"] | None = None
    """Tokens that attend to their row, but that no token attends to."""
    media: Float[Array, "batch *shape"] | None = None
    """An image or a spectrogram for each line, which the tokens are made of in place of `ids`."""

    @property
    def real(self) -> Bool[Array, "batch length"]:
        return self.rows >= 0

    def row_lengths(self) -> Int[Array, "batch length"]:
        """What rotary positions that follow the length go by: for each token, one more than its row's last position."""
        if self.horizons is not None:
            return jnp.maximum(self.positions + 1, self.horizons)
        last = jax.ops.segment_max(self.positions.ravel(), self.rows.ravel(), self.row_count)
        return jnp.where(self.real, last.at[self.rows].get(mode="clip"), 0) + 1

    def shifted(self, start: int) -> "Tokens":
        """What a decoder is given in order to predict these: each row's ids one place later, after `start`."""
        places = jnp.arange(self.ids.shape[1], dtype=jnp.int32)[None]
        previous = jnp.roll(jax.lax.cummax(jnp.where(self.real, places, 0), axis=1), 1, axis=1)
        ids = jnp.where(self.indices == 0, start, jnp.take_along_axis(self.ids, previous, 1, mode="clip"))
        return self._replace(ids=ids, types=None, embeds=None)

    def source_mask(self, source_rows: Int[Array, "batch slots"]) -> Mask:
        """Each token sees all of its row's source."""
        return Mask(self.rows, self.indices, source_rows, jnp.zeros_like(source_rows), one_row=self.one_row)

    def places(self, cache_slots: Size | None) -> Places:
        """Among the line's own tokens, or else among the slots of a cache."""
        if cache_slots is None:
            if self.unseen is not None:
                return Places(Mask(self.rows, self.indices, jnp.where(self.unseen, -1, self.rows), self.indices), None)
            return Places(Mask(self.rows, self.indices, self.rows, self.indices, one_row=self.one_row), None)
        key_indices = jnp.broadcast_to(jnp.arange(cache_slots, dtype=jnp.int32), (self.ids.shape[0], cache_slots))
        # A line of the cache holds one row, so all its keys are row 0.
        query_rows, key_rows = jnp.minimum(self.rows, 0), jnp.zeros_like(key_indices)
        mask = Mask(query_rows, self.indices, key_rows, key_indices, cached=True)
        return Places(mask, jnp.where(self.real, self.indices, -1))


def _flatten(tokens: Tokens) -> tuple[list[dict[str, Any]], tuple[Size, bool]]:
    fields = tokens._asdict()
    return [fields], (fields.pop("row_count"), fields.pop("one_row"))


def _unflatten(static: tuple[Size, bool], children: Any) -> Tokens:
    return Tokens(**children[0], row_count=static[0], one_row=static[1])


# Those two decide shapes and kernels, so a program must not trace them.
jax.tree_util.register_pytree_node(Tokens, _flatten, _unflatten)
