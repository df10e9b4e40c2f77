"""Records from CSV and TSV files."""

import collections
import csv
import itertools
import json
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from jaxformers.errors import InputError
from jaxformers.records import streams
from jaxformers.records.columns import Columns, column_numbers, find_columns, missing_column
from jaxformers.records.streams import Line
from jaxformers.records.tally import Note, Record, Tally

_HEAD_LINES = 30  # How far down the header may be.
_DELIMITERS = ",;\t|"


class _Row(NamedTuple):
    line: int  # Where it starts.
    cells: list[str]


def table_records(lines: Iterator[Line], columns: Columns, delimiter: str, tally: Tally) -> Iterator[Record]:
    name = tally.name
    # The csv module has one limit for the whole process. The real one is kept in `_quoted_rows`.
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD_CHARACTERS))
    head = list(itertools.islice(lines, _HEAD_LINES))
    samples = {mark: _sample(head, mark) for mark in dict.fromkeys(delimiter + _DELIMITERS)}
    headers = {mark: row for mark, sample in samples.items() if (row := _header(sample, columns))}
    if headers:
        delimiter = min(headers, key=lambda mark: (headers[mark].line, -len(headers[mark].cells)))
        _skip_title(name, head[: headers[delimiter].line - 1], tally.note)
        head = head[headers[delimiter].line - 1 :]
    elif delimiter == ",":
        delimiter = next((mark for mark, sample in samples.items() if _usual_width(sample) > 1), delimiter)
    opening = next((text for _, text in head if not text.isspace()), "")
    spaced = opening.count(f"{delimiter} ") == opening.count(delimiter) > 0  # As in "id, text".
    rows = _rows(itertools.chain(head, lines), delimiter, spaced, tally)

    if headers:
        first = next(rows)
        places = _named_places(name, columns, first)
    else:
        rows, ahead = itertools.tee(rows)
        first = next((row for row in ahead if row.cells), _Row(0, []))
        del ahead  # Or it would hold every row that is read from here on.
        if not first.cells:
            return
        places = _numbered_places(name, columns, first, samples[delimiter])
        tally.note(f"{name}: columns are given by number, so no line is a header. Cells end at {delimiter!r}.")

    width = len(first.cells)
    for line, cells in rows:
        if width == 1 and not cells:  # Spreadsheets write a lone empty cell as a blank line.
            tally.blank(line)
        elif width > 1 and not any(map(str.strip, cells)):
            tally.leave_out(line)
        elif len(cells) != width:
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells, but line {first.line} has {width}. "
                f"Put double quotes around a text that holds {delimiter!r} or a line break, and remove "
                "lines that are not records."
            )
        else:
            yield from tally.keep(line, tuple(cells[place].replace("\r\n", "\n") for place in places))


def _sample(head: list[Line], delimiter: str) -> list[_Row]:
    """A lenient reading of the first rows, since the delimiter may be wrong and a title may hold anything."""
    reader = csv.reader((text for _, text in head), delimiter=delimiter, skipinitialspace=True)
    sample, line = [], 1
    for cells in reader:
        if any(map(str.strip, cells)):
            sample.append(_Row(line, cells))
        line = reader.line_num + 1
    return sample


def _header(sample: list[_Row], columns: Columns) -> _Row | None:
    """The first row that names the columns."""
    if column_numbers(columns) is not None:  # A number is never a name: a record may well hold a "1".
        return None
    for above, row in itertools.pairwise([_Row(0, []), *sample]):
        # "2,text" below "1,good" is one more record, whose text happens to be a column's name.
        pairs = zip(row.cells, above.cells, strict=False)
        is_record = any(cell.isdecimal() and over.isdecimal() for cell, over in pairs)
        if not is_record and find_columns(row.cells, columns) is not None:
            return row
    return None


def _usual_width(sample: list[_Row]) -> int:
    """The number of cells that most rows have, or 0."""
    widths = collections.Counter(len(row.cells) for row in sample)
    return next((width for width, count in widths.most_common(1) if count > 0.6 * len(sample)), 0)


def _skip_title(name: str, title: list[Line], note: Note) -> None:
    if any(text.startswith("```") for _, text in title):  # Its other end would be read as a record.
        raise InputError(f"{name} is inside a Markdown code fence. Remove the two lines of ```.")
    if any(text.strip() for _, text in title):
        note(f"{name}: the header is on line {len(title) + 1}, so the lines above it are skipped.")


def _named_places(name: str, columns: Columns, header: _Row) -> list[int]:
    places = find_columns(header.cells, columns)
    if places is None:  # Only the lenient reading found them.
        raise InputError(f"{name}, line {header.line} has {missing_column(header.cells, columns, 'column')}.")
    for place in places:
        if header.cells.count(header.cells[place]) > 1:
            raise InputError(f"{name}, line {header.line}: two columns are named {header.cells[place]!r}. Rename one.")
    return places


def _numbered_places(name: str, columns: Columns, first: _Row, sample: list[_Row]) -> list[int]:
    places = column_numbers(columns)
    if places is None:
        fullest = max((row.cells for row in [first, *sample]), key=lambda cells: sum(map(bool, cells)))
        shown = fullest if find_columns(fullest, columns) is None else first.cells
        raise InputError(
            f"{name} has {missing_column(shown, columns, 'column')}: "
            "a name, or a number from 1 if the file has no header."
        )
    line, cells = first
    if max(places) >= len(cells):
        raise InputError(f"{name}, line {line} has no column {max(places) + 1}: they run from 1 to {len(cells)}.")
    return places


class _NotACell(Exception):
    """A quote encloses no cell."""

    def __init__(self, line: int, reason: object) -> None:
        super().__init__(reason)
        self.line = line


def _rows(lines: Iterator[Line], delimiter: str, spaced: bool, tally: Tally) -> Iterator[_Row]:
    """A blank line has no cells."""
    try:
        yield from (
            _tsv_rows(lines, spaced, tally) if delimiter == "\t" else _quoted_rows(lines, delimiter, spaced, tally)
        )
    except _NotACell as error:
        raise InputError(
            f"{tally.name}, line {error.line}: a quoted cell is malformed ({error}). "
            'Close its quotes, and write a quote inside it as "".'
        ) from None


def _tsv_rows(lines: Iterator[Line], spaced: bool, tally: Tally) -> Iterator[_Row]:
    """Many TSV files quote nothing. Only all of a file can tell, so from its first quote on it is read twice."""
    width = 0
    for line in lines:
        row = _split(line, spaced)
        if any(cell.startswith('"') for cell in row.cells):
            break
        width = width or len(row.cells)
        yield row
    else:
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        spool.writelines(json.dumps(kept) + "\n" for kept in itertools.chain([line], lines))

        def again() -> Iterator[Line]:
            spool.seek(0)
            return map(json.loads, spool)

        if _quotes_cells(_quoted_rows(again(), "\t", spaced, tally, width), tally):
            yield from _quoted_rows(again(), "\t", spaced, tally, width)
        else:
            yield from (_split(line, spaced) for line in again())


def _split(line: Line, spaced: bool) -> _Row:
    number, text = line
    cells = [] if text.isspace() else text.rstrip("\r\n").split("\t")
    return _Row(number, [cell.lstrip(" ") for cell in cells] if spaced else cells)


def _quotes_cells(rows: Iterator[_Row], tally: Tally) -> bool:
    """Whether a TSV file can be read with quoting. One that has needed quotes and then breaks them is refused."""
    has_needed_quotes = False
    try:
        for row in rows:
            has_needed_quotes |= any("\t" in cell or "\n" in cell or cell.startswith('"') for cell in row.cells)
    except _NotACell as error:
        if has_needed_quotes:
            raise
        tally.note(f"{tally.name}, line {error.line}: its quotes enclose no cell, so all the file's quotes are text.")
        return False
    return True


def _quoted_rows(lines: Iterator[Line], delimiter: str, spaced: bool, tally: Tally, width: int = 0) -> Iterator[_Row]:
    """Each row as the csv module reads it. `width` is that of the rows before these, if there were any."""
    taken: list[Line] = []  # The lines of the row that is being read.

    def take() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line[1]) + (size if taken else 0)
            taken.append(line)
            if len(taken) > 1 and size > streams.MAX_RECORD_CHARACTERS:
                raise streams.too_long(tally.name, taken[0][0])
            yield line[1]

    try:
        for cells in csv.reader(take(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if delimiter == "\t" and _quotes_join_cells(taken, cells, width or len(cells)):
                raise _NotACell(taken[0][0], "its quotes join whole cells")
            yield _Row(taken[0][0], [] if taken[0][1].isspace() else cells)
            width = width or len(cells)
            taken.clear()
    except csv.Error as error:
        raise _NotACell(taken[0][0], error) from None


def _quotes_join_cells(lines: list[Line], cells: list[str], width: int) -> bool:
    """Whether quotes have swallowed the tabs or line ends of lines that are whole rows as they stand."""
    if width < 2 or (len(lines) == 1 and len(cells) == width):
        return False
    return {text.count("\t") + 1 for _, text in lines if not text.isspace()} == {width}
