"""The int8 weight matrix, and the product that defines what the native kernel must give.

Plain rounding ruins these models, since a few huge channels use up the whole range. So first each input
channel is centred and rescaled, with the weights taking the opposite scale; then each block of 128 inputs is
rotated by a Hadamard matrix, in the weights too, which spreads what outliers remain. Neither changes the
product. Activations and weights are then rounded with a scale for every block, so rows share no scale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt8

from jaxformers.kernels.matrices.base import Matrix

BLOCK = 128
PANEL = 64
# x86 multiplies unsigned by signed bytes. Storing weights plus 128 leaves the correction to the
# activations, which have far fewer sums to keep.
_ZERO = 128
_HADAMARD = 1 - 2 * (np.bitwise_count(np.arange(BLOCK)[:, None] & np.arange(BLOCK)) % 2).astype(np.float32)
_FULL = jax.lax.Precision.HIGHEST


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Matrix(Matrix):
    """The file, the native kernel and XLA all use this layout."""

    values: UInt8[Array, "panels blocks 32 64 4"]
    """Output `64 * panel + column` and input `128 * block + 4 * group + i` are at [panel, block, group, column, i]."""
    scales: Float[Array, "panels blocks 64"]
    center: Float[Array, " inputs"]
    gain: Float[Array, " inputs"]
    """What is rotated and rounded is `(x - center) * gain`, and `weight / gain / 128`."""
    offset: Float[Array, " outputs"]
    """`weight @ center`, which puts back what centring took away."""

    dtype = "int8"
    native_product = "int8_product"
    split_units = (PANEL, BLOCK)

    @property
    def shape(self) -> tuple[int, int]:
        return self.offset.shape[-1], self.center.shape[-1]

    def multiply(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return _product(x.astype(jnp.float32), self)

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        panel, column = jnp.divmod(jnp.clip(ids.ravel(), 0, self.shape[0] - 1), PANEL)
        values = self.values[panel, :, :, column].astype(jnp.float32) - _ZERO
        blocks = values.reshape(*values.shape[:2], BLOCK) * self.scales[panel, :, column][..., None]
        rows = _rotate(blocks).reshape(ids.size, BLOCK * values.shape[1])
        return (rows[:, : self.shape[1]] * self.gain[None]).reshape(*ids.shape, self.shape[1])

    def partition(self, outputs: str | None, inputs: str | None) -> "Int8Matrix":
        specs: Any = (P(outputs, inputs), P(outputs, inputs), P(inputs), P(inputs), P(outputs))
        return Int8Matrix(*specs)

    def as_summand(self, count: int) -> "Int8Matrix":
        # Every slice adds the offset, which must count once.
        return dataclasses.replace(self, offset=self.offset / count)

    def tensors(self) -> dict[str, Any]:
        return {f".{name}": part for name, part in vars(self).items()}


def _rotate(blocks: Float[Array, "rows blocks 128"]) -> Float[Array, "rows blocks 128"]:
    """Done twice, this multiplies by 128."""
    return jnp.dot(blocks, _HADAMARD, precision=_FULL)


def _to_blocks(x: Float[Array, "rows inputs"]) -> Float[Array, "rows blocks 128"]:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[-1] % BLOCK)))
    return _rotate(padded.reshape(x.shape[0], padded.shape[-1] // BLOCK, BLOCK))


def _round_blocks(
    x: Float[Array, "rows inputs"],
) -> tuple[Float[Array, "rows blocks 128"], Float[Array, "rows blocks"]]:
    blocks = _to_blocks(x)
    reach = jnp.maximum(jnp.abs(blocks).max(-1), 1e-30)
    # XLA's maximum can pass over a NaN, and so does rounding. The rotation has spread it to the whole block.
    reach = jnp.where(jnp.isfinite(blocks[..., 0]), reach, jnp.nan)
    return jnp.round(blocks * (127 / reach)[..., None]), reach * (1 / 127)


def by_panels(function: Callable[[Float[Array, "64 inputs"]], Any], weight: Float[Array, "outputs inputs"]) -> Any:
    """`function` of each panel of rows, stacked. Float32 copies of a whole table would set the peak memory."""
    # Unless it is handed plain bits, XLA on a CPU widens all of a 16-bit matrix before the loop.
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint16) if weight.dtype.itemsize == 2 else weight

    def one_panel(start: Array) -> Any:
        rows = bits.at[start + jnp.arange(PANEL)].get(mode="fill", fill_value=0)
        return function(jax.lax.bitcast_convert_type(rows, weight.dtype).astype(jnp.float32))

    return jax.lax.map(one_panel, jnp.arange(0, len(weight), PANEL))


@jax.jit
def to_int8(
    weight: Float[Array, "outputs inputs"], center: Float[Array, " inputs"], gain: Float[Array, " inputs"]
) -> Int8Matrix:
    def one_panel(rows: Array) -> tuple[Array, Array, Array]:
        values, scales = _round_blocks(rows / gain[None] / BLOCK)
        stored = (values + _ZERO).astype(jnp.uint8).reshape(PANEL, -1, BLOCK // 4, 4)
        return stored.transpose(1, 2, 0, 3), scales.T, jnp.dot(rows, center, precision=_FULL)

    values, scales, offset = by_panels(one_panel, weight)
    return Int8Matrix(values, scales, center, gain, offset.ravel()[: len(weight)])


@jax.custom_jvp
def _product(x: Float[Array, "rows inputs"], matrix: Int8Matrix) -> Float[Array, "rows outputs"]:
    rounded, scales = _round_blocks((x - matrix.center[None]) * matrix.gain[None])

    def add_block(total: Array, block: Array) -> tuple[Array, None]:
        stored = matrix.values[:, block].transpose(1, 3, 0, 2).reshape(BLOCK, -1)
        weights = jax.lax.bitcast_convert_type(stored ^ jnp.uint8(_ZERO), jnp.int8)
        dots = jnp.dot(rounded[:, block].astype(jnp.int8), weights, preferred_element_type=jnp.int32)
        scale = scales[:, block, None] * matrix.scales[:, block].reshape(1, -1)
        return total + dots.astype(jnp.float32) * scale, None

    empty = jnp.zeros((x.shape[0], len(matrix.values) * PANEL), jnp.float32)
    total, _ = jax.lax.scan(add_block, empty, jnp.arange(scales.shape[1]))
    return total[:, : matrix.shape[0]] + matrix.offset[None]


@_product.defjvp
def _straight_through(primals: tuple[Array, Int8Matrix], tangents: tuple[Array, Int8Matrix]) -> tuple[Array, Array]:
    """Rounding has no slope, so the derivative is that of the float product. The matrix is a constant."""
    x, matrix = primals
    values = (matrix.values.astype(jnp.float32) - _ZERO) * matrix.scales[:, :, None, :, None]
    weight = values.transpose(0, 3, 1, 2, 4).reshape(len(values) * PANEL, -1, BLOCK)[: matrix.shape[0]]
    slope = jnp.einsum("mbk,nbk->mn", _to_blocks(tangents[0] * matrix.gain[None]), weight, precision=_FULL)
    return _product(x, matrix), slope
