"""Writing one value to chosen places of a flattened array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Shaped

from jaxformers.errors import InputError, check_integer
from jaxformers.kernels.backends import Implementation, check_implementation, dispatch
from jaxformers.kernels.checks import as_integers, check_range, is_traced
from jaxformers.kernels.gpu.cards import PallasKernel


def strided_fill(
    x: Shaped[ArrayLike, "*shape"],
    value: Shaped[ArrayLike, ""],
    stride: Int[ArrayLike, ""],
    count: Int[ArrayLike, ""],
    *,
    implementation: Implementation | None = None,
) -> Shaped[Array, "*shape"]:
    """Set `count` elements of the flattened `x`, `stride` apart from the first, to `value`.

    >>> jf.kernels.strided_fill(np.zeros((2, 2), int), 1, stride=2, count=2).tolist()
    [[1, 0], [1, 0]]
    """
    check_implementation(implementation, "strided_fill", ("xla", "pallas"))
    x = jnp.asarray(x)
    if not is_traced(stride, count):
        step = check_integer("stride", np.asarray(stride).item(), 1)
        places = check_integer("count", np.asarray(count).item(), 0)
        if (places - 1) * step >= x.size:
            raise InputError(
                f"count={places} with stride={step} passes the end of {x.size} elements. "
                f"Use a count of at most {-(-x.size // step)}."
            )
    return _strided_fill(x, jnp.asarray(value, x.dtype), jnp.int32(stride), jnp.int32(count), implementation)


def indexed_fill(
    x: Shaped[ArrayLike, "*shape"],
    value: Shaped[ArrayLike, ""],
    indices: Int[ArrayLike, "..."],
    *,
    implementation: Implementation | None = None,
) -> Shaped[Array, "*shape"]:
    """Set the elements of the flattened `x` at `indices` to `value`.

    An index outside the array is an error. Under `jit`, where it cannot be, that index is skipped.

    >>> jf.kernels.indexed_fill(np.zeros(4, int), 1, [0, 2]).tolist()
    [1, 0, 1, 0]
    """
    check_implementation(implementation, "indexed_fill", ("xla", "pallas"))
    x, indices = jnp.asarray(x), as_integers("indices", indices)
    check_range("indices", indices, x.size, "the array's size")
    return _indexed_fill(x, jnp.asarray(value, x.dtype), jnp.asarray(indices, jnp.int32).ravel(), implementation)


@functools.partial(jax.jit, static_argnames="implementation")
def _strided_fill(x: Array, value: Array, stride: Array, count: Array, implementation: Implementation | None) -> Array:
    pallas = PallasKernel("strided_fill", pays=x.dtype.itemsize <= 4)
    return dispatch(implementation, _strided_reference, x, value, stride, count, pallas=pallas)


def _strided_reference(x: Array, value: Array, stride: Array, count: Array) -> Array:
    place = jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)
    return jnp.where((place % stride == 0) & (place // stride < count), value, x)


@functools.partial(jax.jit, static_argnames="implementation")
def _indexed_fill(x: Array, value: Array, indices: Array, implementation: Implementation | None) -> Array:
    pallas = PallasKernel("indexed_fill", pays=x.dtype.itemsize <= 4)
    return dispatch(implementation, _indexed_reference, x, value, indices, pallas=pallas)


def _indexed_reference(x: Array, value: Array, indices: Array) -> Array:
    return x.ravel().at[indices].set(value, mode="drop", wrap_negative_indices=False).reshape(x.shape)
