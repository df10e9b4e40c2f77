"""A list of modules that Orbax can restore."""

from collections.abc import Iterable
from typing import Any, TypeVar

from flax import nnx
from jax.tree_util import DictKey, SequenceKey

_Module = TypeVar("_Module", bound=nnx.Module)


class ModuleList(nnx.List[_Module]):
    """`nnx.List` keys its items by index and its own bookkeeping by name, and Orbax cannot read a node that mixes them.

    Here the indices are given as a dict's keys, which print the same. The leaves and their order are unchanged.

    Flax has no public hook for that. A pytree of our own would lack its bookkeeping, which Orbax checkpoints list, so
    those that users have stored would no longer restore.
    """

    def __init__(self, modules: Iterable[_Module] = ()) -> None:
        super().__init__(modules)

    def _pytree__flatten_with_paths(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, static = super()._pytree__flatten_with_paths()
        return [(DictKey(key.idx) if isinstance(key, SequenceKey) else key, child) for key, child in children], static
