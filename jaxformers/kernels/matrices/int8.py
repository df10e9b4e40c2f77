"""The int8 weight matrix."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, UInt8

from jaxformers.kernels.matrices.quantized import (
    BLOCK,
    FULL,
    PANEL,
    QuantizedMatrix,
    by_rows,
    layout_with,
    round_blocks,
)

# x86 multiplies unsigned by signed bytes. Storing weights plus 128 leaves the correction to the
# activations, which have far fewer sums to keep.
_ZERO = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Matrix(QuantizedMatrix):
    """Output `64 * panel + column` and input `128 * block + 4 * group + i` are at [panel, block, group, column, i]."""

    dtype = "int8"
    native_product = "int8_product"

    @staticmethod
    def levels(values: UInt8[Array, "lines blocks 32 columns 4"]) -> Int8[Array, "lines columns blocks 128"]:
        signed = jax.lax.bitcast_convert_type(values ^ jnp.uint8(_ZERO), jnp.int8)
        return jax.lax.collapse(signed.transpose(0, 3, 1, 2, 4), 3)

    @classmethod
    def layout(cls, outputs: int, inputs: int) -> dict[str, jax.ShapeDtypeStruct]:
        return layout_with(outputs, inputs, (-(-inputs // BLOCK), BLOCK // 4), jnp.float32)


@jax.jit
def to_int8(
    weight: Float[Array, "outputs inputs"], center: Float[Array, " inputs"], gain: Float[Array, " inputs"]
) -> Int8Matrix:
    def one_panel(rows: Array) -> tuple[Array, Array, Array]:
        values, scales = round_blocks(rows / gain[None] / BLOCK)
        stored = (values + _ZERO).astype(jnp.uint8).reshape(PANEL, -1, BLOCK // 4, 4)
        return stored.transpose(1, 2, 0, 3), scales.T, jnp.dot(rows, center, precision=FULL)

    values, scales, offset = by_rows(one_panel, weight)
    return Int8Matrix(values, scales, center, gain, offset.ravel()[: len(weight)])
