"""Layer and RMS normalisation, with the residual sum that precedes them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.gpu.cards import PallasKernel


@functools.partial(jax.jit, static_argnames=("epsilon", "centres", "offset", "adds_after", "dtype", "implementation"))
def layer_norm(
    x: Float[Array, "*rows width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"] | None,
    residual: Float[Array, "*rows width"] | None = None,
    live: Int[Array, ""] | None = None,
    *,
    epsilon: float,
    centres: bool = True,
    offset: float = 0.0,
    adds_after: bool = False,
    dtype: str | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*rows width"]:
    """Normalise `x + residual` along the last axis. An RMS norm is one that does not centre.

    `offset` is added to `scale`. With `adds_after`, `residual` is added to the result instead.
    The result has `dtype`, or else that of `x`. With `live`, rows past so many may come out as anything.
    """
    options: dict[str, Any] = {"epsilon": epsilon, "centres": centres}
    pallas = (
        None if offset or adds_after else PallasKernel("layer_norm", {**options, "dtype": jnp.dtype(dtype or x.dtype)})
    )
    options |= {"offset": offset, "adds_after": adds_after}
    operands = (x, scale.astype(x.dtype), None if bias is None else bias.astype(x.dtype), residual)
    dtype, native = dtype or x.dtype.name, functools.partial(calls.layer_norm, live=live, **options)
    return dispatch(
        implementation,
        lambda *operands: _reference(*operands, **options).astype(dtype),
        *operands,
        native=lambda *operands: native(*operands).astype(dtype),
        pallas=pallas,
    )


def _reference(
    x: Array,
    scale: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    epsilon: float,
    centres: bool,
    offset: float,
    adds_after: bool,
) -> Array:
    if residual is not None and not adds_after:
        x = x + residual
    # The mean goes first: E[x²] - E[x]² loses every digit of a row whose mean dwarfs its spread.
    centred = x - x.mean(-1, keepdims=True) if centres else x
    normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    scaled = normed * jnp.broadcast_to(scale + offset if offset else scale, x.shape)
    scaled = scaled if bias is None else scaled + jnp.broadcast_to(bias, x.shape)
    return scaled + residual if residual is not None and adds_after else scaled
