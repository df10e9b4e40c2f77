"""Scaled dot-product attention.

One boolean mask says which keys each query sees. Padding, causality, packed rows, the cache and the
ancestry of beams are all expressed in it, so one operation serves them all.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD, PallasKernel

Joined = Float[Array, "batch tokens heads 3 depth"]
"""Query, key and value as one product gives them. Passed for any of the three, it spares a copy of that part."""

_FULL = jax.lax.Precision.HIGHEST
# A decoding step would spend longer rounding the float32 cache than a fused kernel could save.
_FEWEST_FUSED_QUERIES = 16


@functools.partial(jax.jit, static_argnames=("scale", "dtype", "implementation"))
def attention(
    query: Float[Array, "batch queries heads depth"] | Joined,
    key: Float[Array, "batch keys heads depth"] | Joined,
    value: Float[Array, "batch keys heads depth"] | Joined,
    visible: Bool[Array, "batch queries keys"],
    *,
    scale: float,
    dtype: str = "float32",
    implementation: Implementation | None = None,
) -> Float[Array, "batch queries heads depth"]:
    """Each query's average of the values it sees. A query that sees none gives zeros.

    With a 16-bit `dtype`, a GPU may round the operands of both products to it. The softmax stays in float32.
    """
    options: dict[str, Any] = {"scale": scale, "dtype": dtype}
    queries, depth = query.shape[1], query.shape[-1]
    fusing_pays = isinstance(queries, int) and queries >= _FEWEST_FUSED_QUERIES and depth <= DEEPEST_HEAD
    pallas = PallasKernel("attention", options, fusing_pays) if dtype in ("bfloat16", "float16") else None
    use_cudnn = fusing_pays and cudnn.applies(dtype, depth)

    def from_parts(query: Array, key: Array, value: Array, visible: Array) -> Array:
        return dispatch(
            implementation,
            functools.partial(_reference, scale=scale),
            *(x[:, :, :, part] if x.ndim == 5 else x for part, x in enumerate((query, key, value))),
            visible,
            pallas=pallas,
            cudnn=functools.partial(cudnn.attention, **options) if use_cudnn else None,
        )

    native = functools.partial(calls.attention, scale=scale)
    return dispatch(implementation, from_parts, query, key, value, visible, native=native)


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
