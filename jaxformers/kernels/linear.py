"""The product of activations and a weight matrix."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.device import on_accelerator
from jaxformers.kernels.gpu.cards import PallasKernel
from jaxformers.kernels.matrices import Matrix, Weight, as_matrix

# With more rows than this, XLA's own CPU product is as fast or faster: see benchmarks/measures/kernels.py.
_NATIVE_ROWS = {"bfloat16": 32}
_MANY_ROWS = 2048
# On a card, a product of up to so many rows waits for its weights, and not for the tensor cores.
_FEW_ROWS = 256


@functools.partial(jax.jit, static_argnames=("activation", "dtype", "implementation"))
def linear(
    x: Float[Array, "*rows inputs"],
    weight: Weight,
    bias: Float[Array, " outputs"] | None = None,
    residual: Float[Array, "*rows outputs"] | None = None,
    live: Int[Array, ""] | None = None,
    *,
    activation: str = "identity",
    dtype: str = "float32",
    implementation: Implementation | None = None,
) -> Float[Array, "*rows outputs"]:
    """`activation(x @ weight.T + bias) + residual`, summed in float32. With `live`, later rows may be anything."""
    rows = x.size // x.shape[-1]
    # XLA would compute every row, and often only one of a step's logits is wanted.
    most_rows = _NATIVE_ROWS.get(str(weight.dtype), math.inf) * (1 if live is None else 2)
    return dispatch(
        implementation,
        functools.partial(_reference, activation=activation, dtype=dtype),
        x,
        weight,
        None if bias is None else bias.astype(jnp.float32),
        residual,
        live,
        native=lambda *operands: calls.linear(*operands, activation=activation).astype(dtype),
        native_pays=isinstance(rows, int) and rows <= most_rows,
        pallas=_pallas_kernel(rows, weight, {"activation": activation, "dtype": dtype}),
    )


def _pallas_kernel(rows: Any, weight: Weight, options: dict[str, str]) -> PallasKernel | None:
    (outputs, inputs), kind = weight.shape, str(weight.dtype)
    if not isinstance(rows, int) or not 0 < rows * outputs < 2**31:  # The kernels count in 32 bits.
        return None
    if isinstance(weight, Matrix):
        return PallasKernel(f"{kind}_product", options) if rows <= _FEW_ROWS else None
    if kind == "float32" or outputs % 8 or inputs % 64:
        return None
    return PallasKernel("product_of_few_rows" if rows <= _FEW_ROWS else "product_of_many_rows", options)


def _reference(
    x: Array,
    weight: Weight,
    bias: Array | None,
    residual: Array | None,
    live: Array | None,
    *,
    activation: str,
    dtype: str,
) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    y = as_matrix(weight).multiply(rows, dtype).astype(jnp.float32)
    if bias is not None and isinstance(rows.shape[0], int) and rows.shape[0] > _MANY_ROWS and not on_accelerator():
        # On a CPU, XLA spells the bias out for every row. Unless that waits for `x`, it does so for all layers at once.
        y += bias[None] + 0 * jax.lax.stop_gradient(rows[:, :1]).astype(jnp.float32)
    elif bias is not None:
        y += bias[None]
    y = ACTIVATIONS[activation](y).reshape(*x.shape[:-1], weight.shape[0])
    return (y if residual is None else y + residual).astype(dtype)
