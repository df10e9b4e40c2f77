"""A float32, bfloat16 or float16 matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxformers.kernels.device import on_accelerator
from jaxformers.kernels.matrices.base import Matrix


class FloatMatrix(Matrix):
    """A passing view. The model holds the plain array, which is what `jax.grad` and optax expect."""

    native_product = "float_product"
    split_units = (1, 1)

    def __init__(self, array: Any) -> None:
        self._array, self.dtype = array, array.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self._array.shape

    def multiply(self, x: Float[Array, "rows inputs"], dtype: str = "float32") -> Float[Array, "rows outputs"]:
        weight = self._array
        if weight.dtype == jnp.float32:
            # Accelerators round float32 operands unless each product asks them not to.
            return jnp.einsum("mk,nk->mn", x.astype(jnp.float32), weight, precision=jax.lax.Precision.HIGHEST)
        if x.shape[0] == 1 and not on_accelerator():
            # Given a single row, XLA widens the whole matrix on a CPU, at ten times the cost.
            return self.multiply(jnp.pad(x, ((0, 1), (0, 0))), dtype)[:1]
        # XLA would write float32 sums to memory, and round them in another kernel.
        result = weight.dtype if weight.dtype == dtype else jnp.float32
        return jnp.einsum("mk,nk->mn", x.astype(weight.dtype), weight, preferred_element_type=result)

    def multiply_part(
        self, x: Float[Array, "rows inputs"], part: Int[Array, ""], count: int
    ) -> Float[Array, "rows outputs_of_part"]:
        return FloatMatrix(self._array.reshape(count, -1, self.shape[1])[part]).multiply(x).astype(jnp.float32)

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        return self._array.at[ids].get(mode="clip").astype(jnp.float32)

    def partition(self, outputs: str | None, inputs: str | None) -> P:
        return P(outputs, inputs)

    def as_summand(self, count: int) -> Array:
        return self._array

    def padded_for(self, ways: int) -> Array:
        return self._array

    def with_padding_as_outputs(self) -> Array:
        return self._array

    def tensors(self) -> dict[str, Any]:
        return {"": self._array}
