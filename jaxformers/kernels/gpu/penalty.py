"""The repetition penalty: a copy of the scores, with those of earlier tokens changed."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu.launch import check_type
from jaxformers.kernels.gpu.scatter import scatter


def penalize_previous_tokens(scores: Array, ids: Array, penalty: Array) -> Array:
    check_type("penalize_previous_tokens", scores)
    vocab = scores.shape[-1]
    row_starts = jnp.arange(0, scores.size, vocab, dtype=jnp.int32).reshape(*ids.shape[:-1], 1)
    places = jnp.where((ids >= 0) & (ids < vocab), row_starts + ids, -1)
    return scatter(scores.ravel(), places.ravel(), _penalized, penalty[None]).reshape(scores.shape)


def _penalized(score: Array, penalty: Array) -> Array:
    old, by = score.astype(jnp.float32), penalty.astype(jnp.float32)
    return jax.lax.select(old < 0, old * by, old / by).astype(score.dtype)
