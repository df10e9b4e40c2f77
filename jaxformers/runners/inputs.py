"""What users give a runner: checking it, and cutting it into chunks."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxformers.batching.running import chunks
from jaxformers.errors import InputError

Input = str | Sequence[int]
"""A text, or its token ids."""

# Enough rows to pack tightly, and few enough that memory stays flat and progress shows.
_CHUNK_CHARACTERS = 200_000
_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Pair:
    """Two texts that make one row."""

    first: str
    second: str

    def __len__(self) -> int:
        return len(self.first) + len(self.second)


def require_texts(name: str, values: Iterable[Any]) -> None:
    for value in values:
        if not isinstance(value, str):
            raise InputError(f"{name} must be text, not {type(value).__name__} ({value!r:.40}).")


def in_chunks(inputs: Iterable[Any]) -> Iterator[list[Any]]:
    return chunks(inputs, lambda item: len(item) if hasattr(item, "__len__") else 0, _CHUNK_CHARACTERS, _CHUNK_ROWS)


def one_or_many(inputs: Any) -> tuple[list[Any], bool]:
    """`inputs` as a list, and whether it was a single text or a single list of ids."""
    if isinstance(inputs, str):
        return [inputs], True
    if isinstance(inputs, bytes | Mapping | set) or not isinstance(inputs, Iterable):
        raise InputError(f"Expected a text or a list of texts, not {type(inputs).__name__}.")
    items = list(inputs.tolist() if hasattr(inputs, "tolist") else inputs)
    if items and all(isinstance(item, numbers.Integral) for item in items):
        return [items], True
    return items, False
