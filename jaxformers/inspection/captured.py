"""The dict that `probe` returns."""

from typing import Any

import jax
from jaxtyping import Array

from jaxformers.models.patterns import matches


@jax.tree_util.register_pytree_with_keys_class
class Captured(dict[str, Array]):
    """Its keys are full names, but any pattern that matches one of them alone finds it too."""

    def _matching(self, pattern: object) -> list[str]:
        return [name for name in self if isinstance(pattern, str) and matches(pattern, name)]

    def __missing__(self, pattern: str) -> Array:
        names = self._matching(pattern)
        if len(names) != 1:
            listed = ", ".join((names or list(self))[:4]) or "none"
            raise KeyError(f"{pattern!r} matches {len(names)} of the captured activations. Name one, such as: {listed}")
        return self[names[0]]

    def __contains__(self, pattern: object) -> bool:
        return len(self._matching(pattern)) == 1

    def get(self, pattern: str, default: Any = None) -> Any:
        return self[pattern] if pattern in self else default  # noqa: SIM401

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], tuple[str, ...]]:
        names = tuple(sorted(self))  # As JAX orders a plain dict.
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Captured":
        return cls(zip(names, values, strict=True))
