"""The product of activations and a weight matrix, and the look-up of a matrix's rows."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.matrices.int8 import Int8Matrix, int8_product, int8_rows

Matrix = Float[Array, "outputs inputs"] | Int8Matrix

# With more rows than this, XLA's own CPU product is as fast or faster: see benchmarks/measures/kernels.py.
_NATIVE_ROWS = {"float32": 512, "bfloat16": 32}


@functools.partial(jax.jit, static_argnames=("activation", "implementation"))
def linear(
    x: Float[Array, "*rows inputs"],
    weight: Matrix,
    bias: Float[Array, " outputs"] | None = None,
    *,
    activation: str = "identity",
    implementation: Implementation | None = None,
) -> Float[Array, "*rows outputs"]:
    """`activation(x @ weight.T + bias)`, summed in float32."""
    rows = x.size // x.shape[-1]
    return dispatch(
        implementation,
        functools.partial(_reference, activation=activation),
        x,
        weight,
        None if bias is None else bias.astype(jnp.float32),
        native=functools.partial(calls.linear, activation=activation),
        native_pays=isinstance(rows, int) and rows <= _NATIVE_ROWS.get(str(weight.dtype), math.inf),
    )


def _reference(x: Array, weight: Matrix, bias: Array | None, *, activation: str) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    y = int8_product(rows, weight) if isinstance(weight, Int8Matrix) else _float_product(rows, weight)
    y = ACTIVATIONS[activation](y if bias is None else y + bias[None])
    return y.reshape(*x.shape[:-1], weight.shape[0])


def _float_product(x: Array, weight: Array) -> Array:
    if weight.dtype == jnp.float32:
        # Accelerators round float32 operands unless each product asks them not to.
        return jnp.einsum("mk,nk->mn", x, weight, precision=jax.lax.Precision.HIGHEST)
    if x.shape[0] == 1:
        # Given a single row, XLA widens the whole matrix on a CPU, at ten times the cost.
        return _float_product(jnp.pad(x, ((0, 1), (0, 0))), weight)[:1]
    return jnp.einsum("mk,nk->mn", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)


def take_rows(table: Matrix, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
    """The rows of `table` at `ids`, in float32."""
    if isinstance(table, Int8Matrix):
        return int8_rows(table, ids)
    return table.at[ids].get(mode="clip").astype(jnp.float32)
