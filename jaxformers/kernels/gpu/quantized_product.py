"""The product of few rows with an int8 or int4 matrix, which is read once, as it is stored, and widened in registers.

A stored word holds one output's weights for four inputs, or eight. So the words of a panel's block are split into
planes, by their place in the word, and the rotation puts the inputs in the same order.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.gpu import tiles
from jaxformers.kernels.gpu.launch import launch, pipeline, shared, unravel
from jaxformers.kernels.matrices.int4 import HALF, LEVELS
from jaxformers.kernels.matrices.quantized import BLOCK, HADAMARD, PANEL, QuantizedMatrix

_BLOCKS_WANTED, _MOST_SPLITS, _STAGES = 256, 4, 4
# The float32 with these bits is 2**23, and its lowest byte counts in ones.
_MAGIC = 0x4B000000
_LEVEL_WORDS = (LEVELS.astype(np.int32) + 128).astype(np.uint8).view("<i4").tolist()
_INPUT_ORDER = {
    "int8": np.arange(BLOCK).reshape(-1, 4).T.ravel(),
    "int4": np.arange(BLOCK).reshape(2, 2, HALF // 8, 4).transpose(3, 1, 0, 2).ravel(),
}


def quantized_product(
    x: Array, matrix: Any, bias: Array | None, residual: Array | None, live: Any, *, activation: str, dtype: str
) -> Array:
    (outputs, inputs), rows = matrix.shape, math.prod(x.shape[:-1])
    panels, blocks = matrix.scales.shape[:2]
    height = min(-(-rows // 8) * 8, 64)
    bands = -(-rows // height)
    splits = max(min(-(-_BLOCKS_WANTED // (panels * bands)), _MOST_SPLITS, blocks // _STAGES), 1)
    parts, words = (1, BLOCK // 4) if matrix.dtype == "int8" else (2, BLOCK // 8)
    sums = launch(
        f"{matrix.dtype}_product",
        functools.partial(_body, rows=rows, outputs=outputs, splits=splits),
        panels * splits * bands,
        jax.ShapeDtypeStruct((splits * rows * outputs,), jnp.float32),
        _rotated(x.reshape(rows, inputs), matrix, bands * height),
        jax.lax.bitcast_convert_type(matrix.values, jnp.int32),
        matrix.scales,
        scratch=(
            shared((_STAGES, height, BLOCK), jnp.bfloat16, columns=words),
            shared((_STAGES, words, PANEL), jnp.int32),
            plgpu.SMEM((_STAGES, PANEL), matrix.scales.dtype),
            plgpu.Barrier(num_arrivals=2 + parts, num_barriers=_STAGES),
        ),
    )
    y = sum(sums.reshape(splits, rows, outputs), matrix.offset[None] + (0 if bias is None else bias[None]))
    y = ACTIVATIONS[activation](y).reshape(*x.shape[:-1], outputs)
    return (y if residual is None else y + residual).astype(dtype)


def _rotated(x: Float[Array, "rows inputs"], matrix: QuantizedMatrix, height: int) -> Float[Array, "height rotated"]:
    (rows, inputs), blocks = x.shape, matrix.scales.shape[1]

    def body(
        block: Array, x: Any, center: Any, gain: Any, hadamard: Any, out: Any, rotation: Any, arrived: Any
    ) -> None:
        plgpu.copy_gmem_to_smem(hadamard, rotation, arrived)
        band, part = unravel(block, blocks)
        row, column = tiles.places(tiles.ROWS, BLOCK)
        row, column = row + band * tiles.ROWS, column + part * BLOCK
        channel = jnp.minimum(column, inputs - 1)
        given = tiles.gather(x, jnp.minimum(row, rows - 1) * inputs + channel).astype(jnp.float32)
        scaled = jnp.where(column < inputs, (given - tiles.gather(center, channel)) * tiles.gather(gain, channel), 0)
        plgpu.barrier_wait(arrived)
        rotated = tiles.multiply((scaled.astype(jnp.bfloat16), rotation))
        tiles.scatter(out, jnp.where(row < height, (row * blocks + part) * BLOCK, -1), rotated, in_rows=True)

    return launch(
        "rotation",
        body,
        -(-height // tiles.ROWS) * blocks,
        jax.ShapeDtypeStruct((height * blocks * BLOCK,), jnp.bfloat16),
        x.ravel(),
        matrix.center,
        matrix.gain,
        jnp.asarray(HADAMARD[:, _INPUT_ORDER[matrix.dtype]].astype(jnp.bfloat16)),
        scratch=(shared((BLOCK, BLOCK), jnp.bfloat16), plgpu.Barrier()),
    ).reshape(height, -1)


def _body(block: Array, *refs: Any, rows: int, outputs: int, splits: int) -> None:
    x, values, scales, out, x_tiles, word_tiles, scale_tiles, arrived = refs
    height, blocks, words = x_tiles.shape[1], scales.shape[1], word_tiles.shape[1]
    stored_parts, groups = values.shape[1:3]
    panel, split, band = unravel(block, splits, x.shape[0] // height)
    share, parts = -(-blocks // splits), words // groups
    output, row = tiles.places(PANEL, height)

    def fetch(step: Array, stage: Array, arrived: Any) -> None:
        number = split * share + step
        for part in range(parts):
            stored = values.at[panel, jnp.minimum(number * parts + part, stored_parts - 1)]
            plgpu.copy_gmem_to_smem(stored, word_tiles.at[stage, pl.ds(part * groups, groups)], arrived)
        plgpu.copy_gmem_to_smem(scales.at[panel, number], scale_tiles.at[stage], arrived)
        inputs = x.at[pl.ds(band * height, height), pl.ds(number * BLOCK, BLOCK)]
        plgpu.copy_gmem_to_smem(inputs, x_tiles.at[stage], arrived)

    def add_block(step: Array, stage: Array, total: Array) -> Array:
        stored = plgpu.layout_cast(tiles.transposed(word_tiles.at[stage])[...], plgpu.Layout.WGMMA_TRANSPOSED)
        stored = plgpu.layout_cast(stored, plgpu.Layout.WGMMA)
        as_bytes = [stored] if parts == 1 else [_levels(stored), _levels(stored >> 16)]
        planes = [_widened(four, place) for four in as_bytes for place in range(4)]
        inputs = [tiles.transposed(x_tiles.at[stage, :, pl.ds(at * words, words)]) for at in range(len(planes))]
        scale = tiles.gather(scale_tiles.at[stage], output).astype(jnp.float32)
        return total + tiles.multiply(*zip(planes, inputs, strict=True)) * scale

    steps = jnp.minimum(share, blocks - split * share)
    total = pipeline(steps, _STAGES, arrived, fetch, add_block, tiles.full((PANEL, height), 0))
    output, row = output + panel * PANEL, row + band * height
    tiles.scatter(out, jnp.where((row < rows) & (output < outputs), (split * rows + row) * outputs + output, -1), total)


def _levels(codes: Int[Array, "outputs words"]) -> Int[Array, "outputs words"]:
    """The four lowest nibbles' levels plus 128, a byte each."""
    table = [tiles.full(codes.shape, word, jnp.int32) for word in _LEVEL_WORDS]
    negative, positive = (tiles.pick_bytes(table[at], table[at + 1], codes & 0x7777) for at in (0, 2))
    return tiles.pick_bytes(negative, positive, 0x3210 | ((codes & 0x8888) >> 1))


def _widened(words: Int[Array, "outputs words"], place: int) -> Float[Array, "outputs words"]:
    """One byte of each word, less 128. A conversion from integers would take several times as long."""
    magic, picks = (tiles.full(words.shape, word, jnp.int32) for word in (_MAGIC, 0x7650 | place))
    shifted = jax.lax.bitcast_convert_type(tiles.pick_bytes(words, magic, picks), jnp.float32)
    return (shifted - (2**23 + 128)).astype(jnp.bfloat16)
