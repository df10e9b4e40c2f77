"""Records from CSV and TSV files."""

import collections
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator

from jaxformers.errors import InputError
from jaxformers.records import streams
from jaxformers.records.columns import Columns, column_numbers, find_columns, missing_column

Line = tuple[int, str]
Row = tuple[int, list[str]]

_HEAD_LINES = 30  # How far down the header may be.
_DELIMITERS = ",;\t|"


def table_records(
    lines: Iterator[Line], name: str, columns: Columns, delimiter: str, note: Callable[[str], None]
) -> Iterator[tuple[str, ...]]:
    # The csv module has one limit for the whole process. The real one is kept in `_rows`.
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD_CHARACTERS))
    head = list(itertools.islice(lines, _HEAD_LINES))
    samples = {mark: _sample(head, name, mark) for mark in dict.fromkeys(delimiter + _DELIMITERS)}
    headers = {mark: row for mark, sample in samples.items() if (row := _header(sample, columns))}
    if headers:
        delimiter = max(headers, key=lambda mark: len(headers[mark][1]))
    else:
        delimiter = next((mark for mark, sample in samples.items() if _usual_width(sample) > 1), delimiter)
    rows = _rows(itertools.chain(head, lines), name, delimiter)

    if headers:
        start, first = headers[delimiter]
        places = find_columns(first, columns) or []
        for place in places:
            if first.count(first[place]) > 1:
                raise InputError(f"{name}, line {start}: two columns are named {first[place]!r}. Rename one.")
        if start != samples[delimiter][0][0]:
            note(f"{name}: the header is on line {start}, so the lines above it are skipped.")
        rows = itertools.dropwhile(lambda row: row[0] <= start, rows)
        needed = max(index for index, cell in enumerate(first) if cell.strip()) + 1
    else:
        if (opening := next(rows, None)) is None:
            return
        start, first = opening
        places = _numbered_places(name, columns, samples[delimiter] or [opening])
        note(f"{name}: columns are given by number, so line {start} is read as a record, not as a header.")
        rows = itertools.chain([opening], rows)
        needed = max(len(first), max(places) + 1)

    spaced = bool(headers) and all(cell.startswith(" ") for cell in first[1:])  # As in "id, text".
    for number, cells in rows:
        if spaced:
            cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
        if len(cells) < needed or any(cell.strip() for cell in cells[len(first) :]):
            raise InputError(
                f"{name}, line {number}: {len(cells)} cells, but line {start} has {len(first)}. "
                f"Put double quotes around a text that holds {delimiter!r} or a line break, and remove "
                "lines that are not records."
            )
        yield tuple(cells[place].replace("\r\n", "\n") for place in places)


def _numbered_places(name: str, columns: Columns, sample: list[Row]) -> list[int]:
    widest = max((cells for _, cells in sample), key=lambda cells: sum(map(bool, cells)))
    places = column_numbers(columns)
    if places is None:
        if find_columns(widest, columns) is not None:
            raise InputError(f"{name} has records above its header. Remove the lines above the header.")
        raise InputError(
            f"{name} has {missing_column(widest, columns, 'column')}: "
            "a name, or a number from 1 if the file has no header."
        )
    if max(places) >= len(widest):
        raise InputError(f"{name} has no column {max(places) + 1}: its columns run from 1 to {len(widest)}.")
    return places


def _sample(head: list[Line], name: str, delimiter: str) -> list[Row]:
    sample = []
    try:
        for row in _rows(head, name, delimiter):
            sample.append(row)
    except InputError:  # The wrong delimiter, or a record that goes on past the head.
        pass
    return sample


def _header(sample: list[Row], columns: Columns) -> Row | None:
    """The first row that names the columns, if nothing above it is as full as a record."""
    fullest = 0
    for number, cells in sample:
        filled = sum(bool(cell.strip()) for cell in cells)
        # A number is never a name: a record may well hold a "1".
        if column_numbers(columns) is None and find_columns(cells, columns) is not None:
            return (number, cells) if fullest < max(filled, 2) else None
        fullest = max(fullest, filled)
    return None


def _usual_width(sample: list[Row]) -> int:
    """The number of cells that nearly all rows have, or 0."""
    widths = collections.Counter(len(cells) for _, cells in sample)
    return next((width for width, count in widths.most_common(1) if count > 0.6 * len(sample)), 0)


def _rows(lines: Iterable[Line], name: str, delimiter: str) -> Iterator[Row]:
    """The rows that are not wholly empty, each with the line that it starts on."""
    source, returned = iter(lines), collections.deque[Line]()
    taken: list[Line] = []

    def take() -> str | None:
        line = returned.popleft() if returned else next(source, None)
        if line is None:
            return None
        taken.append(line)
        return line[1]

    def record_lines(first: str) -> Iterator[str]:
        size = 0
        for text in itertools.chain([first], iter(take, None)):
            size += len(text)
            if size > streams.MAX_RECORD_CHARACTERS:
                raise streams.too_long(name, taken[0][0])
            yield text

    while (text := take()) is not None:
        number = taken[0][0]
        cells = text.rstrip("\r\n").split(delimiter)
        if '"' in text:
            spaced = delimiter != "\t" and f'{delimiter} "' in text and f'{delimiter}"' not in text
            reader = csv.reader(record_lines(text), delimiter=delimiter, strict=True, skipinitialspace=spaced)
            try:
                quoted = next(reader)
            except csv.Error as error:
                if delimiter != "\t":
                    raise InputError(
                        f"{name}, line {number}: a quoted cell is malformed ({error}). "
                        'Close its quotes, and write a quote inside it as "".'
                    ) from None
                quoted = None
            # Many TSV files quote nothing, so there a quote that spans whole rows is only text.
            if delimiter == "\t" and (quoted is None or _are_whole_rows(taken)):
                returned.extendleft(reversed(taken[1:]))
            elif quoted is not None:
                cells = quoted
        taken.clear()
        if any(cell.strip() for cell in cells) or (len(cells) == 1 and '"' in text):
            yield number, cells


def _are_whole_rows(lines: list[Line]) -> bool:
    tabs = {text.count("\t") for _, text in lines if text.strip()}
    return len(lines) > 1 and len(tabs) == 1 and tabs != {0}
