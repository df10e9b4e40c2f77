"""Which keys each query sees, as a few integers for each token.

Padding, causality, windows, packed rows and a direct call's cache are all expressed here, so one
attention operation serves them all, and its memory grows with the length and not with its square.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own row. A negative row marks padding, which neither sees nor is seen."""

    query_rows: Int[Array, "batch queries"]
    query_indices: Int[Array, "batch queries"]
    """How many tokens of its row come before each. Unlike a position, a model never shifts it."""
    key_rows: Int[Array, "batch keys"]
    key_indices: Int[Array, "batch keys"]
    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    """A query sees only the keys whose index differs from its own by less than this."""
    cached: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the keys are a cache's slots, where a line holds one row and an unused slot holds zeros."""
    one_row: bool = dataclasses.field(default=False, metadata={"static": True})
    """A promise that lengths describe the mask: a line holds one row and, if causal, its keys are its queries."""

    def distances(self, queries: Int[Array, " chosen"] | slice = slice(None)) -> Int[Array, "batch chosen keys"]:
        """Each query's index less each key's."""
        return self.query_indices[:, queries, None] - self.key_indices[:, None, :]

    def dense(self, queries: Int[Array, " chosen"] | slice = slice(None)) -> Bool[Array, "batch chosen keys"]:
        """The definition that every kernel follows, for all the queries or some."""
        # Padding keys get a number that no query has. With a second comparison instead, jaxlib 0.10's
        # compiler aborts the process on one row of eight tokens, on some processors with AVX-512.
        query_rows = jnp.maximum(self.query_rows[:, queries], -1)
        key_rows = jnp.where(self.key_rows >= 0, self.key_rows, -2)
        visible = query_rows[:, :, None] == key_rows[:, None, :]
        distance = self.distances(queries)
        if self.causal:
            visible &= distance >= 0
        if self.window is not None:
            visible &= jnp.abs(distance) < self.window
        return visible
