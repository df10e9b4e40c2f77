"""SPLADE's weight for each word of the vocabulary, most of which are zero."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.models.embedding import Splade
from jaxformers.models.forward import run, word_logits
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel


@Program
def word_weights(flat: FlatModel, packed: Packed, *, splade: Splade) -> Float[Array, "rows vocab"]:
    def saturated(logits: Array) -> Array:
        weights = jnp.log1p(jnp.maximum(logits, 0))
        return jnp.log1p(weights) if splade.logs_twice else weights

    model = flat.model
    logits = jax.lax.collapse(word_logits(model, run(model, packed.tokens(), select="first").hidden), 0, 2)
    # Both drop padding, whose row is -1.
    if splade.pooling == "max":
        return saturated(jax.ops.segment_max(logits, packed.rows.ravel(), packed.row_count))
    return jax.ops.segment_sum(saturated(logits), packed.rows.ravel(), packed.row_count)


def as_sparse(rows: Iterable[Float[np.ndarray, " vocab"]], vocab: int) -> Any:
    import scipy.sparse

    words, weights = [np.zeros(0, np.int32)], [np.zeros(0, np.float32)]
    for row in rows:
        words.append(np.flatnonzero(row).astype(np.int32))
        weights.append(row[words[-1]])
    ends = np.cumsum(list(map(len, words)))
    return scipy.sparse.csr_array((np.concatenate(weights), np.concatenate(words), ends), (len(ends) - 1, vocab))
