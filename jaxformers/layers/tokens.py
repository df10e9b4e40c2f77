"""A batch of tokens as the layers see it, whether it came padded, packed or one step at a time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Size = Any
"""An array's size: an int, or a symbol while a program is exported."""


class Tokens(NamedTuple):
    ids: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    rows: Int[Array, "batch length"]
    """The input row that each token belongs to; -1 for padding. A packed line holds several rows."""
    visible: Bool[Array, "batch length keys"]
    """The keys that each token attends to: its line's tokens, or the slots of a cache."""
    types: Int[Array, "batch length"] | None = None
    slots: Int[Array, "batch length"] | None = None
    """Where in the cache each token's key and value go; -1 for nowhere."""
    embeds: Float[Array, "batch length width"] | None = None
    """Stands in for the word embeddings of `ids`."""
    invalid: Bool[Array, " batch"] | None = None
    """Lines with an id or position out of range, which must come out as NaN."""

    @property
    def real(self) -> Bool[Array, "batch length"]:
        return self.rows >= 0


def within_rows(rows: Int[Array, "batch length"], causal: bool) -> Bool[Array, "batch length length"]:
    """Let each real token see its own row: all of it, or only up to itself."""
    # Padding keys get a number that no query has. With a second comparison instead, jaxlib 0.10's
    # compiler aborts the process on one row of eight tokens, on some processors with AVX-512.
    visible = rows[:, :, None] == jnp.where(rows >= 0, rows, -2)[:, None, :]
    return jnp.tril(visible) if causal else visible
