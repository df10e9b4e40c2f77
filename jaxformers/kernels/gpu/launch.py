"""Starting a Mosaic GPU kernel.

A block is one warpgroup of 128 threads, so a vector's length must be a multiple of 128. Kernels take lane
numbers and masks as inputs rather than making them, since the oldest supported JAX cannot interpret an iota.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxformers.errors import InputError

LANES = 128
TILE = 16 * LANES
"""How much of a long vector a block holds in its registers at once."""


def launch(body: Callable[..., None], blocks: int, result: Any, *operands: Any, scratch: Sequence[Any] = ()) -> Any:
    """Run `body(block, *operand_refs, result_ref, *scratch_refs)` for every block."""

    def kernel(*refs: Any) -> None:
        body(jax.lax.axis_index("block"), *refs)

    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=tuple(scratch),
        grid=(blocks,),
        grid_names=("block",),
        # The default differs between versions of JAX.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*operands)


def check_type(operation: str, x: Array) -> None:
    if x.dtype.itemsize > 4:
        raise InputError(
            f"The Pallas {operation} takes types of up to 32 bits, not {x.dtype}. Cast, or use implementation=None."
        )
