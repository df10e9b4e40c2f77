"""What a program must know of its arguments, and a model for which that is worked out once."""

import dataclasses
import functools
import threading
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from jaxformers.models.model import Model


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """A pytree without its values. Equal ones are one object, so that comparing them costs nothing."""

    structure: Any
    types: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _described, (self.structure, tuple((kind.shape, kind.dtype, kind.weak_type) for kind in self.types))


_signature = functools.lru_cache(maxsize=4096)(Signature)
_lock = threading.RLock()


def _described(structure: Any, types: tuple[tuple, ...]) -> Signature:
    return signature_of(structure, [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types])


def signature_of(structure: Any, leaves: list[Any]) -> Signature:
    types = tuple(map(jax.typeof, leaves))
    with _lock:
        return _signature(structure, types)


def are_on_first_device(leaves: list[Any]) -> bool:
    """NumPy's arrays count, since they go there."""
    home = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return all(getattr(leaf, "sharding", None) in (home, None) for leaf in leaves)


@jax.tree_util.register_pytree_node_class
class FlatModel:
    """A model flattened once. Walking its modules at every call would cost more than a small step does."""

    def __init__(self, structure: Any, leaves: Any) -> None:
        self._structure, self._leaves = structure, leaves

    @classmethod
    def of(cls, model: "Model") -> "FlatModel":
        leaves, structure = jax.tree.flatten(model)
        return cls(structure, leaves)

    @property
    def model(self) -> "Model":
        return jax.tree.unflatten(self._structure, self._leaves)

    @functools.cached_property
    def signature(self) -> Signature:
        signature = signature_of(self._structure, self._leaves)
        self._structure = signature.structure  # JAX compares it with a program's at each call, first by identity.
        return signature

    @functools.cached_property
    def is_on_first_device(self) -> bool:
        return are_on_first_device(self._leaves)

    @property
    def is_deleted(self) -> bool:
        arrays = (
            leaf for leaf in self._leaves if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        )
        return any(leaf.is_deleted() for leaf in arrays)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._leaves, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Any) -> "FlatModel":
        return cls(structure, leaves)
