"""The residual sum and layer norm: a block for each row, which stays in registers from load to store."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu.launch import LANES, check_type, launch
from jaxformers.kernels.gpu.padding import pad_to


def layer_norm(x: Array, scale: Array, bias: Array | None, residual: Array | None, *, epsilon: float) -> Array:
    check_type("layer_norm", x)
    width = x.shape[-1]
    if not x.size:
        return x

    def body(row: Array, scale: Any, bias: Any, real: Any, *summands_and_out: Any) -> None:
        first, *others, out = summands_and_out
        total = sum((other[row] for other in others), first[row])
        centred = total - total.sum() / width
        if width % LANES:
            centred *= real[...]
        out[row] = centred * jax.lax.rsqrt((centred * centred).sum() / width + epsilon) * scale[...] + bias[...]

    bias = jnp.zeros_like(scale) if bias is None else bias
    summands = [part.reshape(-1, width) for part in (x, residual) if part is not None]
    operands = [pad_to(part.astype(jnp.float32), LANES) for part in (scale, bias, jnp.ones(width), *summands)]
    result = jax.ShapeDtypeStruct(operands[-1].shape, jnp.float32)
    return launch(body, result.shape[0], result, *operands)[:, :width].reshape(x.shape).astype(x.dtype)
