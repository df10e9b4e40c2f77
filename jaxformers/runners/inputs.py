"""What users give a runner: checking it, and cutting it into chunks."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxformers.batching.running import chunks
from jaxformers.errors import InputError
from jaxformers.kernels.device import on_accelerator
from jaxformers.text.checks import column_values, is_column

Input = str | Sequence[int]
"""A text, or its token ids."""
Batch = Mapping[str, Any]
"""What a tokenizer returns: padded ids with their mask."""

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


class MaskedRow(list[int]):
    """The real tokens of one row of a tokenizer's batch."""

    types: list[int] | None = None
    """Its segment ids, unless they are all 0."""


def require_texts(name: str, values: Sequence[Any]) -> None:
    for index, value in enumerate(values):
        if not isinstance(value, str):
            place = f" at index {index}" if len(values) > 1 else ""
            raise InputError(f"{name} must be text, not {type(value).__name__} ({value!r:.40}){place}.")


def in_chunks(inputs: Iterable[Any], most_rows: int | None = None) -> Iterator[list[Any]]:
    # An accelerator waits at the end of each chunk, so a chunk must hold many of its larger batches.
    characters, rows = (size * (8 if on_accelerator() else 1) for size in (_CHUNK_CHARACTERS, _CHUNK_ROWS))
    return chunks(inputs, lambda item: len(item) if hasattr(item, "__len__") else 0, characters, most_rows or rows)


def one_or_many(inputs: Any) -> tuple[list[Any], bool]:
    """`inputs` as a list, and whether it was a single text or a single list of ids."""
    if isinstance(inputs, str):
        return [inputs], True
    if isinstance(inputs, bytes | Mapping | set) or not is_column(inputs):
        mend = ' Pick a column, as in table["text"].' if isinstance(inputs, Mapping) else ""
        raise InputError(f"Expected a text or a list of texts, not {type(inputs).__name__}.{mend}")
    items = column_values(inputs, "The input")
    if items and all(isinstance(item, numbers.Integral) for item in items):
        return [items], True
    return items, False


def texts_or_rows(given: Any) -> tuple[list[Any], bool]:
    """Like `one_or_many`, for a method that takes ids too, and so a tokenizer's batch."""
    if isinstance(given, Mapping) and "input_ids" in given:
        return _unpadded(given)
    inputs, single = one_or_many(given)
    for index, item in enumerate(inputs):
        if isinstance(item, bytes | Mapping) or not hasattr(item, "__len__"):
            mend = ' Pick a column, as in [row["text"] for row in rows].' if isinstance(item, Mapping) else ""
            raise InputError(f"Expected a text or a list of token ids, not {item!r:.60} at index {index}.{mend}")
    return inputs, single


def _unpadded(batch: Batch) -> tuple[list[MaskedRow], bool]:
    if unused := batch.keys() - {"input_ids", "attention_mask", "token_type_ids"}:
        raise InputError(f"The batch holds {unused.pop()!r}. Give input_ids, attention_mask and token_type_ids only.")
    all_ids, single = one_or_many(batch["input_ids"])
    beside = {name: one_or_many(rows)[0] for name, rows in batch.items() if name != "input_ids" and rows is not None}
    for name, rows in beside.items():
        if list(map(np.shape, rows)) != list(map(np.shape, all_ids)):
            raise InputError(f"The batch's {name} and input_ids differ in shape. Give the tokenizer's result as it is.")
    result = []
    for index, ids in enumerate(all_ids):
        mask = np.asarray(beside["attention_mask"][index]) if "attention_mask" in beside else np.ones(np.shape(ids))
        if not np.isin(mask, (0, 1)).all():
            raise InputError(f"Row {index} of attention_mask must hold 1 for real tokens and 0 for padding.")
        row = MaskedRow(np.asarray(ids)[mask == 1].tolist())
        if "token_type_ids" in beside:
            types = np.asarray(beside["token_type_ids"][index])[mask == 1]
            row.types = types.tolist() if types.any() else None
        result.append(row)
    return result, single


def types_of(rows: Sequence[Any]) -> list[list[int]] | None:
    """The segment ids of rows from a tokenizer's batch, if any has a second segment."""
    given = [row.types if isinstance(row, MaskedRow) else None for row in rows]
    if not any(given):
        return None
    return [types or [0] * len(row) for types, row in zip(given, rows, strict=True)]
