"""Records from JSON Lines, or from one JSON array."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxformers.errors import InputError
from jaxformers.records import streams
from jaxformers.records.columns import Columns, column_numbers, find_columns, missing_column
from jaxformers.records.streams import Line
from jaxformers.records.tally import Record, Tally

MAX_JSON_DEPTH = 200

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they were written, since they are wanted as text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def json_records(lines: Iterator[Line], columns: Columns, named_json: bool, tally: Tally) -> Iterator[Record]:
    lines, ahead = itertools.tee(lines)
    is_array = _is_one_array(ahead, lone_list_is_record=not named_json and column_numbers(columns) is not None)
    del ahead  # Or it would hold every line that is read from here on.
    if is_array:
        tally.unit = "item"
        for number, value in enumerate(_decode(_whole(lines, tally.name), tally.name, 1), 1):
            yield from tally.keep(number, _record(value, f"{tally.name}, item {number}", columns))
        return
    for number, line in lines:
        if line.isspace():
            tally.leave_out(number)
        else:
            value = _decode(line.rstrip(), tally.name, number)
            yield from tally.keep(number, _record(value, f"{tally.name}, line {number}", columns))


def _is_one_array(lines: Iterable[Line], *, lone_list_is_record: bool) -> bool:
    """JSON Lines of lists start with "[" too, but there the first line is followed by another value."""
    texts = (text.strip() for _, text in lines if not text.isspace())
    first = next(texts, "")
    if not (first.startswith("[") and first.endswith("]")):
        return first.startswith("[")
    second = next(texts, None)
    return not lone_list_is_record if second is None else second.startswith((",", "]"))


def _whole(lines: Iterable[Line], name: str) -> str:
    texts, size = [], 0
    for _, text in lines:
        texts.append(text)
        size += len(text)
        if size > streams.MAX_RECORD_CHARACTERS:
            raise streams.too_long(name, 1)
    return "".join(texts)


def _decode(text: str, name: str, line: int) -> Any:
    _check_depth(text, f"{name}, line {line}")
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {line + error.lineno - 1} is not valid JSON ({error.msg}: column {error.colno}). "
            "Give one whole record on each line, or one array of records."
        ) from None


def _record(value: Any, where: str, columns: Columns) -> Record:
    if isinstance(value, dict):
        keys = list(value)
        if (places := find_columns(keys, columns)) is None:
            raise InputError(f"{where} has {missing_column(keys, columns, 'key')}.")
        return tuple(_text(value[keys[place]], where) for place in places)
    if isinstance(value, list):
        places = column_numbers(columns)
        if places is None or max(places) >= len(value):
            raise InputError(f"{where} is a list of {len(value)}. Choose from it with --column and a number from 1.")
        return tuple(_text(value[place], where) for place in places)
    if tuple(columns) != (None,):
        raise InputError(f"{where} is a single value, so it has no columns. Leave out --column, or give objects.")
    return (_text(value, where),)


def _text(cell: Any, where: str) -> str:
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise InputError(f"{where} holds a {type(cell).__name__} in place of a text. Choose with --column.")
    if not cell.isascii() and (half := _SURROGATE.search(cell)):
        raise InputError(f"{where} has half of a character, {half[0]!a}. Remove it or restore its other half.")
    return cell


def _check_depth(text: str, where: str) -> None:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for bracket in re.finditer(r"[][{}]", _STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_JSON_DEPTH:
            raise InputError(f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")
