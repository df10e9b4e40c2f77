"""cuDNN's fused attention, with the operands of the reference."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.gpu import cards
from jaxformers.kernels.gpu.padding import pad_to
from jaxformers.kernels.mask import Mask

_ALIGNMENT = 8


def applies(dtype: str, depth: int) -> bool:
    # cuDNN masks by adding a large number, and float16 has none that is sure to outweigh every score.
    return dtype == "bfloat16" and depth % _ALIGNMENT == 0 and depth <= 128 and cards.has_cudnn_attention()


def attention(query: Array, key: Array, value: Array, mask: Mask, *, scale: float) -> Array:
    # JAX's own rule for vmap cannot take a mask that the heads share.
    @jax.custom_batching.sequential_vmap
    def run(query: Array, key: Array, value: Array, visible: Array) -> Array:
        q, k, v = (pad_to(x, _ALIGNMENT, 1, 1) for x in (query, key, value))
        shown = pad_to(visible, _ALIGNMENT, _ALIGNMENT)[:, None]
        heads = jax.nn.dot_product_attention(q, k, v, mask=shown, scale=scale, implementation="cudnn")
        return jnp.where(visible.any(-1)[..., None, None], heads[:, : query.shape[1]].astype(jnp.float32), 0)

    return run(query, key, value, mask.dense())
