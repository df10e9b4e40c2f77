"""Finding the columns that a user named, or the usual ones."""

from collections.abc import Sequence

Columns = Sequence[str | None]

_USUAL_SINGLE = (("text", "sentence", "content"),)
_USUAL_PAIR = (
    ("text", "sentence1", "premise", "question"),
    ("text_pair", "sentence2", "hypothesis", "context"),
)


def find_columns(names: Sequence[str], columns: Columns) -> list[int] | None:
    """Where each column is among `names`, whatever its case and spacing. None if one is missing."""
    plain = [plain_name(name) for name in names]
    places = []
    for slot, column in enumerate(columns):
        if column in names:
            places.append(names.index(column))
            continue
        found = [plain.index(name) for name in map(plain_name, _candidates(columns, slot)) if name in plain]
        if not found:
            return None
        places.append(found[0])
    return places


def column_numbers(columns: Columns) -> list[int] | None:
    """The places of columns that are all given as numbers, counted from 1."""
    places = [int(column) - 1 for column in columns if column and column.isdecimal() and int(column) > 0]
    return places if len(places) == len(columns) else None


def missing_column(names: Sequence[str], columns: Columns, noun: str) -> str:
    plain = set(map(plain_name, names))
    options = (_candidates(columns, slot) for slot in range(len(columns)))
    wanted = next(option for option in options if plain.isdisjoint(map(plain_name, option)))
    found = ", ".join(repr(name[:40]) for name in names[:30]) + ", ..." * (len(names) > 30)
    return f"no {noun} {' or '.join(map(repr, wanted))}. Found: {found or 'none'}. Choose with --column"


def plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def _candidates(columns: Columns, slot: int) -> tuple[str, ...]:
    if (column := columns[slot]) is not None:
        return (column,)
    usual = _USUAL_SINGLE if len(columns) == 1 else _USUAL_PAIR
    return usual[slot] if slot < len(usual) else (f"text{slot + 1}",)
