"""Starting a Mosaic GPU kernel, and keeping its shared memory fed.

A block is one warpgroup of 128 threads, so a vector's length must be a multiple of 128.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformers.errors import InputError

T = TypeVar("T")

LANES = 128
TILE = 16 * LANES
"""How much of a long vector a block holds in its registers at once."""


def launch(
    name: str, body: Callable[..., None], blocks: int, result: Any, *operands: Any, scratch: Sequence[Any] = ()
) -> Any:
    """Run `body(block, *operand_refs, *result_refs, *scratch_refs)` for every block. An operand may be None."""

    def kernel(*refs: Any) -> None:
        given = iter(refs)
        body(jax.lax.axis_index("block"), *(None if one is None else next(given) for one in operands), *given)

    kernel.__name__ = name  # As profiles show it.
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=tuple(scratch),
        grid=(blocks,),
        grid_names=("block",),
        # The default differs between versions of JAX.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*(one for one in operands if one is not None))


def unravel(block: Array, *sizes: int) -> list[Array]:
    """A block's coordinates, given the sizes of all but the first."""
    coordinates: list[Array] = []
    for size in reversed(sizes):
        coordinates.insert(0, jax.lax.rem(block, jnp.int32(size)))
        block = jax.lax.div(block, jnp.int32(size))
    return [block, *coordinates]


def shared(shape: tuple[int, ...], dtype: Any, columns: int | None = None) -> Any:
    """Shared memory as the tensor cores read it: swizzled tiles of eight rows. It can be cut at every `columns`."""
    size = jnp.dtype(dtype).itemsize
    row_bytes = math.gcd(128, (columns or shape[-1]) * size)
    transforms = (plgpu.TilingTransform((8, row_bytes // size)), plgpu.SwizzleTransform(row_bytes))
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=transforms)


def pipeline(
    count: Any,
    stages: int,
    arrived: Any,
    fetch: Callable[[Array, Array, Any], None],
    compute: Callable[[Array, Array, T], T],
    carry: T,
    lag: int = 0,
) -> T:
    """`carry = compute(step, stage, carry)` for each step, while `fetch(step, stage, barrier)` runs steps ahead.

    With a `lag` of 1, a stage may still be read until the next step has been computed.
    """

    def start(step: Array) -> None:
        stage = jax.lax.rem(step, jnp.int32(stages))
        pl.when(step < count)(lambda: fetch(step, stage, arrived.at[stage]))

    def take(step: Array, carry: T) -> T:
        stage = jax.lax.rem(step, jnp.int32(stages))
        plgpu.barrier_wait(arrived.at[stage])
        carry = compute(step, stage, carry)
        plgpu.commit_smem()  # Every thread has read the stage before it is written again.
        start(step + stages - lag)
        return carry

    pl.loop(jnp.int32(0), jnp.int32(stages - lag))(start)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), take, carry)


def check_type(operation: str, x: Array) -> None:
    if x.dtype.itemsize > 4:
        raise InputError(
            f"The Pallas {operation} takes types of up to 32 bits, not {x.dtype}. Cast, or use implementation=None."
        )
