"""Reading rows of an embedding table."""

import functools

import jax
from jaxtyping import Array, Float, Int

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.matrices import Weight, as_matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix


@functools.partial(jax.jit, static_argnames="implementation")
def take_rows(
    table: Weight, ids: Int[Array, "*ids"], *, implementation: Implementation | None = None
) -> Float[Array, "*ids width"]:
    """In float32. An id outside the table is clamped."""
    # XLA reads int8 rows fast enough, but compiles that for longer than all of a model's blocks.
    native = calls.int8_rows if isinstance(table, Int8Matrix) else None
    return dispatch(implementation, lambda table, ids: as_matrix(table).take_rows(ids), table, ids, native=native)
