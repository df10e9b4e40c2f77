"""The product with a 16-bit matrix, with its bias, activation and residual in the same kernel.

With few rows, XLA splits the inputs among blocks and needs another kernel to add their sums. Here each block takes all
the inputs of fewer outputs instead.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.gpu import tiles
from jaxformers.kernels.gpu.launch import launch, pipeline, shared, unravel
from jaxformers.kernels.gpu.padding import pad_to

_BLOCKS_WANTED = 96
# Of shared memory. With many rows, two blocks share a multiprocessor, so that one multiplies while the other stores.
_BYTES, _BYTES_WITH_MANY_ROWS = 192 * 1024, 96 * 1024
# Mosaic cannot lower a function with a derivative of its own.
_ACTIVATIONS = ACTIVATIONS | {"relu": lambda x: jnp.maximum(x, 0)}


def product(
    x: Array, weight: Array, bias: Array | None, residual: Array | None, live: Any, *, activation: str, dtype: str
) -> Array:
    """For outputs in eights, and inputs in sixty-fours."""
    (outputs, inputs), rows = weight.shape, math.prod(x.shape[:-1])
    height = tiles.ROWS if rows <= 4 * tiles.ROWS else 2 * tiles.ROWS
    bands = -(-rows // height)
    widths = [width for width in (128, 64, 32, 16, 8) if outputs % width == 0]
    width = next((width for width in widths if bands * outputs // width >= _BLOCKS_WANTED), widths[-1])
    depth, room = (math.gcd(inputs, 128), _BYTES) if height == tiles.ROWS else (64, _BYTES_WITH_MANY_ROWS)
    stages = min(room // ((height + width) * depth * 2), 8)
    flat = x.reshape(rows, inputs).astype(weight.dtype)
    out = launch(
        "product",
        functools.partial(_body, rows=rows, activation=activation),
        bands * outputs // width,
        jax.ShapeDtypeStruct((rows * outputs,), jnp.dtype(dtype)),
        flat if rows < 8 else pad_to(flat, 8, 1),
        weight,
        bias,
        None if residual is None else residual.ravel(),
        scratch=(
            shared((stages, height, depth), weight.dtype),
            shared((stages, width, depth), weight.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ),
    )
    return out.reshape(*x.shape[:-1], outputs)


def _body(block: Array, *refs: Any, rows: int, activation: str) -> None:
    x, weight, bias, residual, out, x_tiles, weight_tiles, arrived = refs
    (stages, height, depth), width, (outputs, inputs) = x_tiles.shape, weight_tiles.shape[1], weight.shape
    band, panel = unravel(block, outputs // width)
    # The tile's other rows hold anything, and their results are dropped. A copy past the end of `x` is harmless.
    filled = min(height, -(-rows // 8) * 8)

    def fetch(step: Array, stage: Array, arrived: Any) -> None:
        span = pl.ds(step * depth, depth)
        plgpu.copy_gmem_to_smem(x.at[pl.ds(band * height, filled), span], x_tiles.at[stage, pl.ds(0, filled)], arrived)
        plgpu.copy_gmem_to_smem(weight.at[pl.ds(panel * width, width), span], weight_tiles.at[stage], arrived)

    def add_up(total: Any) -> Array:
        def multiply(step: Array, stage: Array, nothing: None) -> None:
            plgpu.wgmma(total, x_tiles.at[stage], tiles.transposed(weight_tiles.at[stage]))
            plgpu.wgmma_wait(1)

        pipeline(inputs // depth, stages, arrived, fetch, multiply, None, lag=1)
        return total[...]

    y = pl.run_scoped(add_up, plgpu.ACC((height, width), jnp.float32))
    for left in range(0, width, 32):  # A part at a time, or an activation would run out of registers.
        part = y[:, left : left + 32]
        row = tiles.places(*part.shape)[0] + band * height
        first = tiles.full(part.shape, panel * width + left, jnp.int32)
        part = _ACTIVATIONS[activation](part if bias is None else part + tiles.gather(bias, first, in_rows=True))
        if residual is not None:
            part += tiles.gather(residual, jnp.minimum(row, rows - 1) * outputs + first, in_rows=True)
        tiles.scatter(out, jnp.where(row < rows, row * outputs + first, -1), part, in_rows=True)
