"""The logarithm of a sum of exponentials: a block for each row, in two passes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu.launch import LANES, TILE, check_type, launch
from jaxformers.kernels.gpu.padding import pad_to


def logsumexp(x: Array, *, axis: int) -> Array:
    check_type("logsumexp", x)
    x = jnp.moveaxis(x, axis, -1)
    if not x.size:
        return jnp.full(x.shape[:-1], -jnp.inf, x.dtype)
    rows = pad_to(x.reshape(-1, x.shape[-1]), LANES if x.shape[-1] <= TILE else TILE, value=-jnp.inf)
    chunks = rows.reshape(len(rows), -1, min(rows.shape[1], TILE))
    result = jax.ShapeDtypeStruct((len(rows),), x.dtype)
    return launch("logsumexp", _body, len(rows), result, chunks).reshape(x.shape[:-1])


def _body(row: Array, chunks: Any, out: Any) -> None:
    # Each lane keeps its own maximum and sum, so the threads meet only once in a pass.
    first, count = chunks[row, 0], chunks.shape[1]
    peak = jax.lax.fori_loop(1, count, lambda i, peaks: jnp.maximum(peaks, chunks[row, i]), first).max()
    # Subtracting an infinite peak from itself would give NaN.
    shift = jax.lax.select(jnp.abs(peak) < jnp.inf, peak, jnp.float32(0))
    sums = jax.lax.fori_loop(1, count, lambda i, sums: sums + jnp.exp(chunks[row, i] - shift), jnp.exp(first - shift))
    out[row] = jnp.log(sums.sum()) + shift
