"""Keeping the keys and values of recent prompts, for later ones that begin alike."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxformers.layers.cache import LayerCache

BUDGET_BYTES = 512 * 10**6
SHORTEST = 64
"""Fewer shared tokens than this are read again, since they would not repay a further program."""
_MOST_KEPT = 16


class Prefix(NamedTuple):
    ids: Int[np.ndarray, " length"]
    layers: tuple[LayerCache, ...]
    """One line, whose first slots are for `ids`."""

    def shared_with(self, prompt: Int[np.ndarray, " length"]) -> int:
        length = min(len(self.ids), len(prompt))
        differing = np.flatnonzero(self.ids[:length] != prompt[:length])
        return int(differing[0]) if len(differing) else length


class Prefixes:
    """The most recent ones, within the budget. Their arrays are never written to, so engines can share them."""

    def __init__(self) -> None:
        self._kept: list[Prefix] = []
        self._lock = threading.Lock()

    def best_for(self, prompt: Sequence[int]) -> Prefix | None:
        """Cut to what it shares with `prompt`, whose last token is always read, for its hidden state."""
        if len(prompt) <= SHORTEST or not (kept := self._kept):
            return None
        ids = np.asarray(prompt[:-1])
        best = max(kept, key=lambda prefix: prefix.shared_with(ids))
        shared = best.shared_with(ids)
        return best._replace(ids=best.ids[:shared]) if shared >= SHORTEST else None

    def keep(self, new: Prefix) -> None:
        if _size(new) > BUDGET_BYTES:
            return
        with self._lock:
            kept = [new, *(old for old in self._kept if old.shared_with(new.ids) < len(old.ids))][:_MOST_KEPT]
            while sum(map(_size, kept)) > BUDGET_BYTES:
                kept.pop()
            self._kept = kept


def _size(prefix: Prefix) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(prefix.layers))
