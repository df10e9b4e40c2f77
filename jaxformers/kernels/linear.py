"""The product of activations and a weight matrix, and the look-up of a matrix's rows."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.backends import Implementation


@functools.partial(jax.jit, static_argnames=("activation", "implementation"))
def linear(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    bias: Float[Array, " outputs"] | None = None,
    *,
    activation: str = "identity",
    implementation: Implementation | None = None,
) -> Float[Array, "*rows outputs"]:
    """`activation(x @ weight.T + bias)`, summed in float32."""
    y = jnp.einsum(
        "...k,nk->...n",
        x.astype(weight.dtype),
        weight,
        # Accelerators round float32 operands unless each product asks them not to.
        precision=jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return ACTIVATIONS[activation](y if bias is None else y + jnp.broadcast_to(bias, y.shape))


def take_rows(table: Float[Array, "rows width"], ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
    """The rows of `table` at `ids`, in float32."""
    return table.at[ids].get(mode="clip").astype(jnp.float32)
