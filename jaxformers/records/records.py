"""The one reader of users' texts: plain text, CSV, TSV, JSON Lines and JSON arrays."""

from collections.abc import Iterator

from jaxformers.errors import InputError, check_choice
from jaxformers.hub.sources import Source
from jaxformers.records.columns import Columns
from jaxformers.records.json_files import json_records
from jaxformers.records.streams import Line, content_suffix, display_name, open_text
from jaxformers.records.tables import table_records
from jaxformers.records.tally import Note, Record, Tally

FORMATS = ("text", "csv", "tsv", "jsonl")

_FORMAT_OF = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_UNREADABLE = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf", ".parquet", ".zip", ".bz2", ".xz", ".zst")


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
    note: Note,
) -> Iterator[Record]:
    """Stream one tuple for each record, with one text for each of `columns`. "-" is standard input.

    A column is a name, a number from 1 for a table without a header, or None for the usual name.
    `note` is told of every row that is left out.
    """
    name, format = display_name(path), format_of(path, format)
    if format == "text" and tuple(columns) != (None,):
        raise InputError(
            f"{name} is read as plain text, which has no columns. Give a CSV, TSV or JSON Lines file, "
            "or say which it is with --format."
        )
    tally = Tally(name, skip_empty, note, len(columns))
    with open_text(path, encoding) as text:
        if format == "text":
            yield from _plain_records(text.lines(), tally)
        elif format == "jsonl":
            yield from json_records(text.lines(), columns, content_suffix(path) == ".json", tally)
        else:
            yield from table_records(text.lines(), columns, "," if format == "csv" else "\t", tally)
    tally.finish()


def _plain_records(lines: Iterator[Line], tally: Tally) -> Iterator[Record]:
    for number, line in lines:
        if line.isspace():
            tally.blank(number)
        else:
            yield from tally.keep(number, (line.rstrip("\r\n"),))
