"""What a user gives as `replace=`: values or functions, by the names of activations."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxformers.errors import InputError
from jaxformers.models.patterns import matching

Replacement = ArrayLike | Callable[[Array], Array]


def replacements_by_name(replace: Any, names: Collection[str]) -> dict[str, list[Replacement]]:
    if not isinstance(replace, Mapping | None):
        raise InputError(f"replace is a {type(replace).__name__}. Give a dict from names to values or functions.")
    changes: dict[str, list[Replacement]] = {}
    for pattern, replacement in (replace or {}).items():
        for name in matching(pattern, names, "activation"):
            changes.setdefault(name, []).append(replacement)
    return changes


def replaced(name: str, x: Array, replacements: Iterable[Replacement]) -> Array:
    for replacement in replacements:
        new = replacement(x) if callable(replacement) else replacement
        if new is None:
            raise InputError(f"The replacement for {name} is None. Give an array, or a function that returns one.")
        new = jnp.asarray(new, x.dtype)
        sizes = zip(new.shape[::-1], x.shape[::-1], strict=False)
        if new.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
            raise InputError(
                f"The replacement for {name} has shape {new.shape}. Give one that broadcasts to {x.shape}."
            )
        x = jnp.broadcast_to(new, x.shape)
    return x
