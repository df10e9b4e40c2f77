"""Checks on arrays that may be traced: values are checked only where they are known."""

from typing import Any

import jax
import numpy as np

from jaxformers.errors import InputError


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def as_integers(name: str, values: Any) -> Any:
    """`values` as an integer array. Known values stay in NumPy, so that no 64-bit one wraps unseen."""
    try:
        array = jax.numpy.asarray(values) if is_traced(values) else np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Pad them, and pass a mask.") from None
    if array.size == 0:
        return array.astype(np.int32)
    if not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} must hold integers, not {array.dtype}.")
    return array


def check_range(name: str, values: Any, limit: int, meaning: str, where: Any = True) -> None:
    """Raise if a known value, among those selected by `where`, is outside [0, limit)."""
    if is_traced(values, where):
        return
    values = np.asarray(values)
    outside = ((values < 0) | (values >= limit)) & np.asarray(where, bool)
    if outside.any():
        raise InputError(
            f"{name} holds {values[outside][0]}, but {meaning} is {limit}. Use values from 0 to {limit - 1}."
        )
