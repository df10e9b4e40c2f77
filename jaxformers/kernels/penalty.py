"""CTRL's repetition penalty."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxformers.errors import InputError, check_number
from jaxformers.kernels.backends import Implementation, check_implementation, dispatch
from jaxformers.kernels.checks import as_integers, check_range, is_traced
from jaxformers.kernels.gpu.cards import PallasKernel


def penalize_previous_tokens(
    scores: Float[ArrayLike, "*batch vocab"],
    previous_ids: Int[ArrayLike, "*batch length"],
    penalty: Float[ArrayLike, ""],
    mask: Shaped[ArrayLike, "*batch length"] | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "*batch vocab"]:
    """Divide the positive scores of earlier tokens by `penalty`, and multiply their negative ones by it.

    A repeated id counts once, and ids where `mask` is zero do not count. An id outside the vocabulary is
    an error; under `jit` it is skipped.

    >>> jf.kernels.penalize_previous_tokens(np.array([[4.0, -1.0, 1.0]]), [[0, 1, 1]], 2.0).tolist()
    [[2.0, -2.0, 1.0]]
    """
    check_implementation(implementation, "penalize_previous_tokens", ("xla", "pallas"))
    scores, ids = jnp.asarray(scores), as_integers("previous_ids", previous_ids)
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        scores = scores.astype(jnp.float32)
    counted = np.ones(ids.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
    if not 0 < scores.ndim == ids.ndim or ids.shape[:-1] != scores.shape[:-1] or counted.shape != ids.shape:
        raise InputError(
            f"scores {scores.shape}, previous_ids {ids.shape} and mask {counted.shape} do not fit. "
            "Give [batch, vocab], [batch, length] and [batch, length]."
        )
    if not is_traced(penalty):
        check_number("penalty", np.asarray(penalty).item(), above=0)
    check_range("previous_ids", ids, scores.shape[-1], "the vocabulary size", where=counted)
    ids = jnp.where(counted, jnp.asarray(ids, jnp.int32), -1)
    return _penalize(scores, ids, jnp.asarray(penalty, scores.dtype), implementation)


@functools.partial(jax.jit, static_argnames="implementation")
def _penalize(scores: Array, ids: Array, penalty: Array, implementation: Implementation | None) -> Array:
    pallas = PallasKernel("penalize_previous_tokens", pays=scores.dtype.itemsize <= 4)
    return dispatch(implementation, _reference, scores, ids, penalty, pallas=pallas)


def _reference(scores: Array, ids: Array, penalty: Array) -> Array:
    def one_row(scores: Array, ids: Array) -> Array:
        # Every copy of a repeated id writes the same value, so it counts once.
        old = scores.at[ids].get(mode="clip")
        new = jnp.where(old < 0, old * penalty, old / penalty)
        return scores.at[ids].set(new, mode="drop", wrap_negative_indices=False)

    rows = scores.reshape(-1, scores.shape[-1])
    return jax.vmap(one_row)(rows, ids.reshape(len(rows), ids.shape[-1])).reshape(scores.shape)
