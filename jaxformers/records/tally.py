"""Keeping output row n on input row n, and saying where it is not."""

from collections.abc import Callable, Iterator

Note = Callable[[str], None]
Record = tuple[str, ...]

_MOST_LISTED = 100


class Tally:
    """Every row of one file passes through here, by its number, so that none is dropped unsaid."""

    def __init__(self, name: str, skip_empty: bool, note: Note, texts: int) -> None:
        self.name, self.note, self.unit = name, note, "line"
        self._skip_empty, self._empty = skip_empty, ("",) * texts
        self._blanks = range(0)
        self._noted_empty = False
        self._left_out, self._listed = 0, list[int]()

    def keep(self, number: int, record: Record) -> Iterator[Record]:
        """The blank lines that were waiting, then this record."""
        for blank in self._blanks:
            if self._keeps(blank, self._empty):
                yield self._empty
        self._blanks = range(0)
        if self._keeps(number, record):
            yield record

    def blank(self, number: int) -> None:
        """A blank line, which is an empty text if a record follows it."""
        self._blanks = range(self._blanks.start or number, number + 1)

    def leave_out(self, number: int) -> None:
        self._left_out += 1
        if len(self._listed) < _MOST_LISTED:
            self._listed.append(number)

    def finish(self) -> None:
        for number in self._blanks:
            self.leave_out(number)
        if self._left_out:
            units = self.unit + "s" * (self._left_out > 1)
            numbers = ", ".join(map(str, self._listed))
            more = f" and {self._left_out - _MOST_LISTED:,} more" if self._left_out > _MOST_LISTED else ""
            self.note(f"{self.name}: left out {self._left_out:,} empty {units}: {units} {numbers}{more}.")

    def _keeps(self, number: int, record: Record) -> bool:
        if any(map(str.strip, record)):
            return True
        if self._skip_empty:
            self.leave_out(number)
            return False
        if not self._noted_empty:
            self.note(
                f"{self.name}, {self.unit} {number} has no text. Empty texts keep their rows, so that input "
                "and output agree; --skip-empty drops them."
            )
            self._noted_empty = True
        return True
