"""What one forward pass carries besides its activations: back end, mesh, compute types, dropout and hooks."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.compute_type import ComputeTypes

Hook = Callable[[Array], Array]


def module_name(path: tuple) -> str:
    return ".".join(map(str, path))


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The same devices and names, with axes along which the compiler chooses the shardings."""
    return None if mesh is None else Mesh(mesh.devices, mesh.axis_names)


class Keep(NamedTuple):
    """The tokens that a caller reads. The others may skip what follows the last block's attention."""

    pick: Hook
    live: Array | None
    """How many of those picked are not padding."""


class Watch:
    """A hook that changes nothing, and keeps what it is shown."""

    value: Any = None

    def __call__(self, x: Array) -> Array:
        self.value = x
        return x


@dataclasses.dataclass
class Draws:
    """Dropout's keys, numbered through the whole pass. A stored training run resumes with the same ones."""

    key: Array
    earlier: Any = 0
    """How many were taken before the program that is being traced."""
    count: int = 0

    def next_key(self) -> Array:
        self.count += 1
        return jax.random.fold_in(self.key, self.earlier + self.count)


class Context:
    """Lives for one call. Without hooks or a key it adds nothing to the compiled program.

    A module hands each child `context.at(name)`, so an activation is named by the way that led to it. A block
    that runs twice thus has two names.
    """

    def __init__(
        self,
        implementation: Implementation | None = None,
        mesh: Mesh | None = None,
        types: ComputeTypes = ComputeTypes(),  # noqa: B008
        key: Array | None = None,
        hooks: Mapping[str, Hook] | None = None,
        live: Array | None = None,
        one_row: bool = False,
    ) -> None:
        self.live = None if mesh or hooks else live
        """How many of the first tokens are not padding, so that kernels may skip the others."""
        self.one_row = one_row
        """Whether hooks see activations without the batch axis, which is then 1."""
        self.implementation, self.mesh, self.types = implementation, automatic(mesh), types
        self.draws = None if key is None else Draws(key)
        self._hooks, self._prefix = hooks or {}, ""

    @property
    def elementwise(self) -> Implementation | None:
        """The back end of kernels that JAX itself shards under a mesh, which it cannot do for a custom call."""
        return "xla" if self.mesh else self.implementation

    def at(self, name: str) -> "Context":
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}."
        return inner

    def with_live(self, live: Array | None) -> "Context":
        inner = copy.copy(self)
        inner.live = None if self.live is None else live
        return inner

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def hooks_here(self) -> dict[str, Hook]:
        """Those within this module, by their names from here, but for those within its blocks."""
        own = {name[len(self._prefix) :]: hook for name, hook in self._hooks.items() if name.startswith(self._prefix)}
        return {name: hook for name, hook in own.items() if "blocks." not in name}

    def is_hooked(self, point: str) -> bool:
        return self._prefix + point in self._hooks

    @property
    def sees_scores(self) -> bool:
        """Whether a hook needs this attention's scores or weights, which no fused kernel holds."""
        return self.is_hooked("scores") or self.is_hooked("weights")

    def hook(self, point: str) -> Hook | None:
        """`tap` for that point, if anything watches it."""
        return functools.partial(self.tap, point) if self.is_hooked(point) else None

    def tap(self, point: str, x: Array) -> Array:
        """Show an activation to its hook, in float32, and go on with what the hook returns."""
        if not self.is_hooked(point):
            return x
        hook, shown = self._hooks[self._prefix + point], x.astype(jnp.float32)
        return (hook(shown[0])[None] if self.one_row else hook(shown)).astype(x.dtype)

    def drops(self, rate: float) -> bool:
        return self.draws is not None and rate > 0

    def dropout(self, x: Array, rate: float) -> Array:
        drop = self.next_dropout(rate)
        return x if drop is None else drop(x, None)

    def next_dropout(self, rate: float) -> Callable[[Array, Array | None], Array] | None:
        """`drop(x, part)`, or None if dropout is off. Each numbered part of an array gets draws of its own."""
        if self.draws is None or rate == 0:
            return None
        key = self.draws.next_key()

        def drop(x: Array, part: Array | None) -> Array:
            kept = jax.random.bernoulli(key if part is None else jax.random.fold_in(key, part), 1 - rate, x.shape)
            return jnp.where(kept, x / (1 - rate), 0)

        return drop
