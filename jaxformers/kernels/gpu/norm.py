"""The residual sum and a layer or RMS norm: a block for each row, which stays in registers from load to store."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu.launch import LANES, check_type, launch
from jaxformers.kernels.gpu.padding import pad_to


def layer_norm(
    x: Array, scale: Array, bias: Array | None, residual: Array | None, *, epsilon: float, centres: bool, dtype: Any
) -> Array:
    check_type("layer_norm", x)
    width = x.shape[-1]
    if not x.size:
        return x.astype(dtype)

    def body(row: Array, scale: Any, bias: Any, real: Any, x: Any, residual: Any, out: Any) -> None:
        total = x[row] if residual is None else x[row] + residual[row]
        if centres:
            total -= total.sum() / width
        if real is not None:
            total *= real[...]
        normed = total * jax.lax.rsqrt((total * total).sum() / width + epsilon) * scale[...]
        out[row] = (normed if bias is None else normed + bias[...]).astype(dtype)

    real = jnp.ones(width) if centres and width % LANES else None
    summands = jax.tree.map(lambda part: part.reshape(-1, width), (x, residual))
    operands = jax.tree.map(lambda part: pad_to(part.astype(jnp.float32), LANES), (scale, bias, real, *summands))
    result = jax.ShapeDtypeStruct(operands[3].shape, dtype)
    return launch("layer_norm", body, result.shape[0], result, *operands)[:, :width].reshape(x.shape)
