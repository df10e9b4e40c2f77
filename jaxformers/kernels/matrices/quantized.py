"""What int8 and int4 matrices share, and the product that defines what the native kernel must give.

Plain rounding ruins these models, since a few huge channels use up the whole range. So first each input
channel is centred and rescaled, with the weights taking the opposite scale; then each block of 128 inputs is
rotated by a Hadamard matrix, in the weights too, which spreads what outliers remain. Neither changes the
product. Activations and weights are then rounded with a scale for every block, so rows share no scale.

Where half of the last block or more is padding, its two rotated halves are alike, and a kernel reads only the first.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, Int8, UInt8

from jaxformers.kernels.matrices.base import Matrix

BLOCK = 128
PANEL = 64
HADAMARD = 1 - 2 * (np.bitwise_count(np.arange(BLOCK)[:, None] & np.arange(BLOCK)) % 2).astype(np.float32)
# For so many rows, the sums of all the blocks are smaller than the widened weights.
_ROWS_BY_BLOCK = 16
_SET_SUM, _LARGEST_STEP = 126, 256
FULL = jax.lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class QuantizedMatrix(Matrix):
    """The file, the native kernel and XLA all use one layout. A panel is 64 outputs."""

    values: UInt8[Array, "panels parts groups 64 4"]
    scales: Float[Array, "panels blocks 64"]
    center: Float[Array, " inputs"]
    gain: Float[Array, " inputs"]
    """What is rotated and rounded is `(x - center) * gain`, and `weight / gain / 128`."""
    offset: Float[Array, " outputs"]
    """`weight @ center`, which puts back what centring took away."""

    split_units = (PANEL, BLOCK)

    @staticmethod
    @abc.abstractmethod
    def levels(values: UInt8[Array, "lines parts groups columns 4"]) -> Int8[Array, "lines columns blocks 128"]:
        """The whole numbers that some stored values stand for."""

    @classmethod
    @abc.abstractmethod
    def layout(cls, outputs: int, inputs: int) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and type of each field."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.offset.shape[-1], self.center.shape[-1]

    def multiply(self, x: Float[Array, "rows inputs"], dtype: str = "float32") -> Float[Array, "rows outputs"]:
        return _product(x.astype(jnp.float32), self)

    def multiply_part(
        self, x: Float[Array, "rows inputs"], part: Int[Array, ""], count: int
    ) -> Float[Array, "rows outputs_of_part"]:
        size = self.shape[0] // count
        first, column = jnp.divmod(part * size, PANEL)
        # A part that is not of whole panels may begin anywhere in one.
        panels = first + jnp.arange(size // PANEL + (2 if size % PANEL else 0), dtype=jnp.int32)
        offsets = self.with_padding_as_outputs().offset.reshape(-1, PANEL)
        values, scales, offset = (one.at[panels].get(mode="clip") for one in (self.values, self.scales, offsets))
        y = dataclasses.replace(self, values=values, scales=scales, offset=offset.ravel()).multiply(x)
        return jax.lax.dynamic_slice_in_dim(y, column, size, 1)

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        panel, column = jnp.divmod(jnp.clip(ids.ravel(), 0, self.shape[0] - 1), PANEL)
        levels = self.levels(self.values[panel, :, :, column][..., None, :])[:, 0].astype(jnp.float32)
        blocks = levels * self.scales[panel, :, column].astype(jnp.float32)[..., None]
        rows = _rotate(blocks).reshape(ids.size, BLOCK * blocks.shape[1])
        return (rows[:, : self.shape[1]] * self.gain[None]).reshape(*ids.shape, self.shape[1])

    def rotated(self) -> Float[Array, "outputs blocks 128"]:
        """The rounded weights in float32, as they multiply `to_blocks((x - center) * gain)`."""
        scales = self.scales.astype(jnp.float32).transpose(0, 2, 1)[..., None]
        return jax.lax.collapse(self.levels(self.values).astype(jnp.float32) * scales, 0, 2)[: self.shape[0]]

    def partition(self, outputs: str | None, inputs: str | None) -> Self:
        is_padded = self.shape[0] != self.values.shape[0] * PANEL
        specs: Any = (P(outputs, inputs), P(outputs, inputs), P(inputs), P(inputs), P(None if is_padded else outputs))
        return type(self)(*specs)

    def as_summand(self, count: int) -> Self:
        # Every slice adds the offset, which must count once.
        return dataclasses.replace(self, offset=self.offset / count)

    def tensors(self) -> dict[str, Any]:
        return {f".{name}": part for name, part in vars(self.padded_for(1)).items()}

    def padded_for(self, ways: int) -> Self:
        panels = -(-self.shape[0] // (PANEL * ways)) * ways

        def resized(part: Any) -> Any:
            # JAX cannot cut an explicitly sharded axis, and NumPy cannot reach another host's shards.
            library = np if getattr(part, "is_fully_addressable", True) else jnp
            kept = library.asarray(part)[:panels]
            return library.pad(kept, [(0, panels - len(kept)), *[(0, 0)] * (kept.ndim - 1)])

        if self.values.shape[0] == panels:
            return self
        return dataclasses.replace(self, values=resized(self.values), scales=resized(self.scales))

    def with_padding_as_outputs(self) -> Self:
        return dataclasses.replace(self, offset=jnp.pad(self.offset, (0, len(self.values) * PANEL - self.shape[0])))


def layout_with(outputs: int, inputs: int, values: tuple[int, int], scales: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """`values` are the parts of a panel, and the groups of a part. `scales` is their type."""
    panels, blocks = -(-outputs // PANEL), -(-inputs // BLOCK)
    return {
        "values": jax.ShapeDtypeStruct((panels, *values, PANEL, 4), np.uint8),
        "scales": jax.ShapeDtypeStruct((panels, blocks, PANEL), scales),
        "center": jax.ShapeDtypeStruct((inputs,), np.float32),
        "gain": jax.ShapeDtypeStruct((inputs,), np.float32),
        "offset": jax.ShapeDtypeStruct((outputs,), np.float32),
    }


def _rotate(blocks: Float[Array, "rows blocks 128"]) -> Float[Array, "rows blocks 128"]:
    """Done twice, this multiplies by 128."""
    return jnp.dot(blocks, HADAMARD, precision=FULL)


def to_blocks(x: Float[Array, "rows inputs"]) -> Float[Array, "rows blocks 128"]:
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[-1] % BLOCK)))
    return _rotate(padded.reshape(x.shape[0], padded.shape[-1] // BLOCK, BLOCK))


def round_blocks(x: Float[Array, "rows inputs"]) -> tuple[Float[Array, "rows blocks 128"], Float[Array, "rows blocks"]]:
    blocks = to_blocks(x)
    reach = jnp.maximum(jnp.abs(blocks).max(-1), 1e-30)
    # XLA's maximum can pass over a NaN, and so does rounding. The rotation has spread it to the whole block.
    reach = jnp.where(jnp.isfinite(blocks[..., 0]), reach, jnp.nan)
    return jnp.round(blocks * (127 / reach)[..., None]), reach * (1 / 127)


def round_sets(x: Float[Array, "rows inputs"]) -> tuple[Float[Array, "rows blocks 128"], Float[Array, "rows blocks"]]:
    """What the AVX2 kernel does in place of `round_blocks`, for the reason in rounding.h. Its error is as small.

    The inputs i, i + 1, i + 8 and i + 9 are rounded in steps of their own size: a whole multiple of the block's scale.
    """
    blocks = to_blocks(x)
    sets = blocks.reshape(*blocks.shape[:2], 8, 2, 4, 2)
    reaches = jnp.abs(sets).sum((3, 5), keepdims=True) + jnp.abs(sets.sum((3, 5), keepdims=True))
    most = jnp.maximum(reaches.max((2, 3, 4, 5), keepdims=True), 1e-30)
    inverse = jax.lax.optimization_barrier(_LARGEST_STEP / most)
    steps = jnp.maximum(jnp.ceil(reaches * inverse), 1)
    rounded = jnp.round(sets * (inverse * (2 * _SET_SUM) / steps)) * steps
    scales = most.reshape(blocks.shape[:2]) * (1 / (2 * _SET_SUM * _LARGEST_STEP))
    return rounded.reshape(blocks.shape), jnp.where(jnp.isfinite(blocks[..., 0]), scales, jnp.nan)


def by_rows(function: Callable[[Array], Any], weight: Float[Array, "outputs inputs"], count: int = PANEL) -> Any:
    """`function` of each `count` rows, stacked. Float32 copies of a whole table would set the peak memory."""
    # Unless it is handed plain bits, XLA on a CPU widens all of a 16-bit matrix before the loop.
    bits = jax.lax.bitcast_convert_type(weight, jnp.uint16) if weight.dtype.itemsize == 2 else weight

    def from_row(start: Array) -> Any:
        rows = bits.at[start + jnp.arange(count)].get(mode="fill", fill_value=0)
        return function(jax.lax.bitcast_convert_type(rows, weight.dtype).astype(jnp.float32))

    return jax.lax.map(from_row, jnp.arange(0, len(weight), count))


@jax.custom_jvp
def _product(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix) -> Float[Array, "rows outputs"]:
    return jax.lax.platform_dependent(x, matrix, cpu=integer_product, default=widened_product)


def widened_product(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix) -> Float[Array, "rows outputs"]:
    """For accelerators, in bfloat16. On a card, XLA reads the weights once for one row, and copies them for more."""
    rotated = to_blocks((x - matrix.center[None]) * matrix.gain[None])
    rows = x.shape[0]
    if not isinstance(rows, int) or rows > _ROWS_BY_BLOCK:
        operands = (jax.lax.collapse(blocks, 1).astype(jnp.bfloat16) for blocks in (rotated, matrix.rotated()))
        return jnp.einsum("mk,nk->mn", *operands, preferred_element_type=jnp.float32) + matrix.offset[None]
    levels = matrix.levels(matrix.values)
    if rows == 1:
        sums = (levels.astype(jnp.float32) * rotated[None]).sum(-1)[None]
    else:
        operands = (one.astype(jnp.bfloat16) for one in (rotated, levels))
        sums = jnp.einsum("mbk,pcbk->mpcb", *operands, preferred_element_type=jnp.float32)
    total = (sums * matrix.scales.astype(jnp.float32).swapaxes(1, 2)[None]).sum(-1)
    return jax.lax.collapse(total, 1)[:, : matrix.shape[0]] + matrix.offset[None]


def integer_product(
    x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, rounding: Callable[[Array], Any] = round_blocks
) -> Float[Array, "rows outputs"]:
    rounded, scales = rounding((x - matrix.center[None]) * matrix.gain[None])
    rounded = rounded.astype(jnp.int8 if rounding is round_blocks else jnp.int16)
    blocks = scales.shape[1]
    parts = -(-matrix.values.shape[1] // blocks)

    def add_block(total: Array, block: Array) -> tuple[Array, None]:
        stored = matrix.values.at[:, block * parts + jnp.arange(parts)].get(mode="clip")
        weights = matrix.levels(stored).reshape(-1, BLOCK).T
        dots = jnp.dot(rounded[:, block], weights.astype(rounded.dtype), preferred_element_type=jnp.int32)
        scale = scales[:, block, None] * matrix.scales[:, block].astype(jnp.float32).reshape(1, -1)
        return total + dots.astype(jnp.float32) * scale, None

    empty = jnp.zeros((x.shape[0], len(matrix.values) * PANEL), jnp.float32)
    total, _ = jax.lax.scan(add_block, empty, jnp.arange(blocks))
    return total[:, : matrix.shape[0]] + matrix.offset[None]


@_product.defjvp
def _straight_through(primals: tuple[Array, QuantizedMatrix], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """Rounding has no slope, so the derivative is that of the float product. The matrix is a constant."""
    x, matrix = primals
    slope = jnp.einsum("mbk,nbk->mn", to_blocks(tangents[0] * matrix.gain[None]), matrix.rotated(), precision=FULL)
    return _product(x, matrix), slope
