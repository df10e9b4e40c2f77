"""Checks on the texts and ids that users give a tokenizer."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from jaxformers.errors import InputError


def is_table(value: Any) -> bool:
    """A DataFrame, an Arrow table, a data set or an array of records, known without importing their libraries."""
    has_columns = hasattr(type(value), "columns") or hasattr(type(value), "column_names")
    return has_columns or bool(getattr(getattr(value, "dtype", None), "names", None))


def is_column(value: Any) -> bool:
    """Whether it holds items. Arrow's tables and the columns of some libraries can only be indexed."""
    return isinstance(value, Iterable) or (hasattr(value, "__len__") and hasattr(value, "__getitem__"))


def column_values(column: Iterable[Any], name: str) -> list[Any]:
    """The items of any column, as Python's own values. Iterating over a table would give its columns' names."""
    if is_table(column):
        raise InputError(f'{name} is a whole table ({type(column).__name__}). Pick a column, as in table["text"].')
    for method in ("to_pylist", "tolist"):
        if hasattr(column, method):
            return list(getattr(column, method)())
    return list(column)


def checked_pair(text: Any, pair: Any) -> list[str]:
    return [checked_text(text, "text")] + ([] if pair is None else [checked_text(pair, "pair")])


def checked_texts(texts: Any, name: str) -> list[str]:
    if isinstance(texts, str):
        return [checked_text(texts, name)]
    if isinstance(texts, bytes | Mapping) or not is_column(texts):
        raise InputError(f"{name} should be a string or a list of strings, not {type(texts).__name__}.")
    return [
        text if type(text) is str and text.isascii() else checked_text(text, f"{name}[{index}]")
        for index, text in enumerate(column_values(texts, name))
    ]


def checked_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} should be a string, not {type(text).__name__} ({text!r:.40}).")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name} has a lone surrogate, {text[error.start]!a}, at character {error.start}. "
                "Decode its source with the right encoding, or remove that character."
            ) from None
    return text


def checked_ids(ids: Any, size: int) -> list[int]:
    row = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(row, str | bytes) or not isinstance(row, Iterable):
        raise InputError(f"Expected a list of token ids, not {type(ids).__name__}.")
    row = list(row)
    for id in row:
        if type(id) is not int and (isinstance(id, bool) or not isinstance(id, numbers.Integral)):
            raise InputError(f"Expected one row of whole-number token ids, but it holds {id!r:.40}.")
        if not 0 <= int(id) < size:
            raise InputError(f"Token id {id} is outside this vocabulary, whose ids run from 0 to {size - 1}.")
    return list(map(int, row))
