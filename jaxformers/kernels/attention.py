"""Scaled dot-product attention, on the fastest back end. `attention_xla.py` defines its result."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.kernels.attention_xla import Keys, Queries, RelativeBias, attend, keep_nan_in_its_row
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD, PallasKernel
from jaxformers.kernels.mask import Mask

Joined = Float[Array, "batch tokens kv_heads parts depth"]
"""As one product gives them: for each key head its queries, its key and its value.

Passed for any of the three, it spares a copy of that part.
"""

# The fused kernels work on tiles of queries, which a decoding step would leave nearly empty.
_FEWEST_FUSED_QUERIES = 16


def split_joined(qkv: Joined) -> tuple[Queries, Keys, Keys]:
    return jax.lax.collapse(qkv[:, :, :, :-2], 2, 4), qkv[:, :, :, -2], qkv[:, :, :, -1]


@functools.partial(jax.jit, static_argnames=("scale", "coarse", "implementation"))
def attention(
    query: Queries | Joined,
    key: Keys | Joined,
    value: Keys | Joined,
    mask: Mask,
    bias: RelativeBias | None = None,
    *,
    scale: float,
    coarse: bool = False,
    implementation: Implementation | None = None,
) -> Queries:
    """Each query's average of the values that it sees, in float32. A query that sees none gives zeros.

    Consecutive query heads share a key head. With 16-bit operands the weights are rounded to that type too,
    but the scores and the softmax stay in float32. `coarse` lets a CPU multiply in 16-bit integers, which errs by
    about 1e-4 of the operands' lengths: far less than the quantized product that made them did.
    """
    queries, depth, dtype = query.shape[1], query.shape[-1], query.dtype.name
    has_fixed_sizes = isinstance(queries, int) and isinstance(key.shape[1], int)
    fusing_pays = has_fixed_sizes and queries >= _FEWEST_FUSED_QUERIES and depth <= DEEPEST_HEAD
    pallas = fused = None
    if dtype in ("bfloat16", "float16"):
        pallas = PallasKernel("attention", {"scale": scale}, fusing_pays)
        fused = cudnn.kernel_for(dtype, depth, mask, scale) if fusing_pays else None

    def from_parts(query: Array, key: Array, value: Array, mask: Mask, bias: Array | None) -> Array:
        query, key, value = (split_joined(x)[part] if x.ndim == 5 else x for part, x in enumerate((query, key, value)))
        key, value = keep_nan_in_its_row(key, value, mask)
        reference = functools.partial(attend, scale=scale)
        if bias is not None:  # No fused kernel for a card takes one.
            return reference(query, key, value, mask, bias)
        return dispatch(implementation, reference, query, key, value, mask, pallas=pallas, cudnn=fused)

    native = functools.partial(calls.attention, scale=scale, coarse=coarse) if query.dtype == jnp.float32 else None
    return dispatch(implementation, from_parts, query, key, value, mask, bias, native=native)
