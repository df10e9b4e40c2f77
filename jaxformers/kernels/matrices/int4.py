"""The int4 weight matrix."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int8, UInt8

from jaxformers.kernels.matrices.quantized import BLOCK, PANEL, QuantizedMatrix, layout_with

HALF = BLOCK // 2
LEVELS = np.array([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], np.int8)
"""What each code stands for. Rotated weights are close to normal, for which these are the best 16 (Max, 1960)."""
LEVELS_DEVIATION = 46.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int4Matrix(QuantizedMatrix):
    """The low four bits at [panel, half, group, column, i] are for input `64 * half + 4 * group + i`.

    The high four are for the input 32 further on. A last half with no second one stands for both.
    """

    dtype = "int4"
    native_product = "int4_product"

    @staticmethod
    def levels(values: UInt8[Array, "lines halves 8 columns 4"]) -> Int8[Array, "lines columns blocks 128"]:
        if values.shape[1] % 2:
            values = jnp.concatenate([values, values[:, -1:]], 1)
        by_column = values.transpose(0, 3, 1, 2, 4)
        codes = jnp.concatenate([by_column & 15, by_column >> 4], 3)
        # A card's compiler fuses selections and shifts into a product, but not a table's look-up.
        words = [jnp.full(codes.shape, word) for word in LEVELS.view("<i4")]
        codes = codes.astype(jnp.int32)
        levels = (jax.lax.select_n(codes >> 2, *words) >> 8 * (codes & 3)).astype(jnp.int8)
        return levels.reshape(*codes.shape[:2], codes.shape[2] // 2, BLOCK)

    @classmethod
    def layout(cls, outputs: int, inputs: int) -> dict[str, jax.ShapeDtypeStruct]:
        return layout_with(outputs, inputs, (-(-inputs // HALF), HALF // 8), jnp.bfloat16)


def packed(codes: UInt8[Array, "outputs inputs"]) -> UInt8[Array, "panels halves 8 64 4"]:
    """For whole panels and halves."""
    parts = codes.reshape(-1, PANEL, codes.shape[1] // HALF, 2, HALF // 8, 4)
    return (parts[:, :, :, 0] | parts[:, :, :, 1] << 4).transpose(0, 2, 3, 1, 4)
