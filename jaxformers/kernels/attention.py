"""Scaled dot-product attention, on the fastest back end. `attention_xla.py` defines its result."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.attention_xla import Joined, Keys, Queries, RelativeBias, attend, keep_nan_in_its_row, part_of
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.gpu.cards import DEEPEST_HEAD, PallasKernel
from jaxformers.kernels.mask import Mask

# The fused kernels work on tiles of queries, which a decoding step would leave nearly empty.
_FEWEST_FUSED_QUERIES = 16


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
    native = functools.partial(calls.attention, scale=scale, coarse=coarse) if query.dtype == jnp.float32 else None
    pallas = fused = None
    if dtype in ("bfloat16", "float16"):
        pallas = PallasKernel("attention" if mask.one_row else "packed_attention", {"scale": scale}, fusing_pays)
        fused = cudnn.kernel_for(dtype, depth, mask, scale) if bias is None else None
    reference = functools.partial(_reference, scale=scale)
    return dispatch(implementation, reference, query, key, value, mask, bias, native=native, pallas=pallas, cudnn=fused)


def _reference(query: Array, key: Array, value: Array, mask: Mask, bias: Array | None, *, scale: float) -> Array:
    key, value = keep_nan_in_its_row(part_of(key, 1), part_of(value, 2), mask)
    return attend(part_of(query, 0), key, value, mask, bias, scale=scale)
