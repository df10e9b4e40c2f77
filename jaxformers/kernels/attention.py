"""Scaled dot-product attention.

One boolean mask says which keys each query sees. Padding, causality, packed rows, the cache and the
ancestry of beams are all expressed in it, so one operation serves them all.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls

_FULL = jax.lax.Precision.HIGHEST


@functools.partial(jax.jit, static_argnames=("scale", "dtype", "implementation"))
def attention(
    query: Float[Array, "batch queries heads depth"],
    key: Float[Array, "batch keys heads depth"],
    value: Float[Array, "batch keys heads depth"],
    visible: Bool[Array, "batch queries keys"],
    *,
    scale: float,
    dtype: str = "float32",
    implementation: Implementation | None = None,
) -> Float[Array, "batch queries heads depth"]:
    """Each query's average of the values it sees. A query that sees none gives zeros."""
    reference, native = (functools.partial(run, scale=scale) for run in (_reference, calls.attention))
    return dispatch(implementation, reference, native, query, key, value, visible)


def _reference(query: Array, key: Array, value: Array, visible: Array, *, scale: float) -> Array:
    return weighted_values(attention_weights(query, key, visible, scale), value)


def attention_weights(
    query: Float[Array, "batch queries heads depth"],
    key: Float[Array, "batch keys heads depth"],
    visible: Bool[Array, "batch queries keys"],
    scale: float,
) -> Float[Array, "batch heads queries keys"]:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query * scale, key, precision=_FULL)
    # Masking by selection, with a finite floor, keeps a fully masked row and its gradient finite.
    scores = jnp.where(visible[:, None], scores, jnp.finfo(scores.dtype).min)
    return jnp.where(visible.any(-1)[:, None, :, None], jax.nn.softmax(scores), 0)


def weighted_values(
    weights: Float[Array, "batch heads queries keys"], value: Float[Array, "batch keys heads depth"]
) -> Float[Array, "batch queries heads depth"]:
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision=_FULL)
