"""The one reader of users' texts: plain text, CSV, TSV and JSON Lines."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxformers.errors import InputError, check_choice
from jaxformers.hub.sources import Source
from jaxformers.records.columns import Columns, column_numbers, find_columns, missing_column
from jaxformers.records.streams import content_suffix, display_name, numbered_lines, open_text
from jaxformers.records.tables import Line, table_records

FORMATS = ("text", "csv", "tsv", "jsonl")
MAX_JSON_DEPTH = 200

_FORMAT_OF = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_UNREADABLE = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf", ".parquet", ".zip", ".bz2", ".xz", ".zst")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they were written, since they are wanted as text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def format_of(path: Source, format: str | None = None) -> str:
    """The format that was asked for, or else the one that the file's name implies."""
    if format is not None:
        check_choice("format", format, FORMATS)
        return format
    if (suffix := content_suffix(path)) in _UNREADABLE:
        raise InputError(f"{path} is a {suffix} file. Save it as plain text, CSV, TSV or JSON Lines.")
    return _FORMAT_OF.get(suffix, "text")


def read_records(
    path: Source,
    *,
    columns: Columns = (None,),
    encoding: str | None = None,
    skip_empty: bool = False,
    format: str | None = None,
    note: Callable[[str], None],
) -> Iterator[tuple[str, ...]]:
    """Stream one tuple for each record, with one text for each of `columns`. "-" is standard input.

    A column is a name, a number from 1 for a table without a header, or None for the usual name.
    """
    name, format = display_name(path), format_of(path, format)
    if format == "text" and tuple(columns) != (None,):
        raise InputError(
            f"{name} is read as plain text, which has no columns. Give a CSV, TSV or JSON Lines file, "
            "or say which it is with --format."
        )
    with open_text(path, encoding) as stream:
        lines = numbered_lines(stream, name)
        if format == "text":
            records = _plain_records(lines, name, (lambda _: None) if skip_empty else note)
        elif format == "jsonl":
            records = (_json_record(line, f"{name}, line {at}", columns) for at, line in lines if line.strip())
        else:
            records = table_records(lines, name, columns, "," if format == "csv" else "\t", note)
        for record in records:
            if not skip_empty or any(text.strip() for text in record):
                yield record


def _plain_records(lines: Iterator[Line], name: str, note: Callable[[str], None]) -> Iterator[tuple[str, ...]]:
    blanks, noted = 0, False  # Blank lines wait for a text, since those that end the file are no records.
    for number, line in lines:
        if line.isspace():
            blanks += 1
            continue
        if blanks and not noted:
            note(
                f"{name}, line {number - blanks} is blank. Blank lines keep their rows, so that row and "
                "line numbers agree; --skip-empty drops them."
            )
            noted = True
        yield from itertools.repeat(("",), blanks)
        blanks = 0
        yield (line.rstrip("\r\n"),)


def _json_record(line: str, where: str, columns: Columns) -> tuple[str, ...]:
    _check_depth(line, where)
    try:
        value = _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where} is not valid JSON ({error.msg}: column {error.pos + 1}). "
            "JSON Lines has one whole record on each line."
        ) from None
    if isinstance(value, dict):
        keys = list(value)
        if (places := find_columns(keys, columns)) is None:
            raise InputError(f"{where} has {missing_column(keys, columns, 'key')}.")
        cells = [value[keys[place]] for place in places]
    elif isinstance(value, list) and (places := column_numbers(columns)) and max(places) < len(value):
        cells = [value[place] for place in places]
    elif isinstance(value, str) and tuple(columns) == (None,):
        cells = [value]
    else:
        raise InputError(
            f'{where} is not an object such as {{"text": "..."}}. JSON Lines has one record on each line; '
            "if that is a list, choose its item with --column and a number from 1."
        )
    return tuple(_json_text(cell, where) for cell in cells)


def _json_text(cell: Any, where: str) -> str:
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise InputError(f"{where} holds a {type(cell).__name__} in place of a text. Choose with --column.")
    if not cell.isascii() and (half := _SURROGATE.search(cell)):
        raise InputError(f"{where} has half of a character, {half[0]!a}. Remove it or restore its other half.")
    return cell


def _check_depth(line: str, where: str) -> None:
    if line.count("[") + line.count("{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for bracket in re.finditer(r"[][{}]", _JSON_STRING.sub("", line)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_JSON_DEPTH:
            raise InputError(f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")
