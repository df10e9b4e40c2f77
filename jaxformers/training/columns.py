"""Which of a user's columns play which part, by the names that public data sets give them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxformers.errors import InputError, suggest, warn_caller
from jaxformers.text.checks import column_values, is_table

Data = Any
"""A dict of columns, a list of dicts, a DataFrame, an Arrow table or a `datasets.Dataset`."""
Form = dict[str, str]
"""The column that plays each part."""

_PAIR_NAMES = (
    ("text", "pair"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "answer"),
    ("query", "passage"),
    ("question", "answer"),
    ("question", "passage"),
    ("question", "sentence"),
)
_NEGATIVE = re.compile(r"negative(_\d+)?")
# These say where an example came from, so nothing is lost by passing over them.
_BOOKKEEPING = {"id", "idx", "title", "source", "label_text"}


def read_columns(data: Data, head: str | None) -> dict[str, list]:
    """The columns that `head` trains on, each under the name of its part."""
    table = _as_table(data)
    forms = _forms(head, list(table))
    complete = [form for form in forms if table.keys() >= set(form.values())]
    if complete:
        # Tokenizing a data set leaves its texts in place, and any labels then go with the ids.
        form = max(complete, key=lambda form: ("input_ids" in form, len(form)))
    else:
        form = max(forms, key=lambda form: len(table.keys() & form.values()))

    wanted = "{" + ", ".join(f"{name!r}: [...]" for name in form.values()) + "}"
    unused = [name for name in table if name not in {*form.values(), *_BOOKKEEPING}]
    if unused and isinstance(data, Mapping):
        known = {name for other in forms for name in other.values()} - table.keys()
        raise InputError(f"The {head!r} head has no use for {unused[0]!r}.{suggest(unused[0], known)} Give {wanted}.")
    if missing := [name for name in form.values() if name not in table]:
        raise InputError(
            f"The data has no column {missing[0]!r}, only {list(table)}. The {head!r} head needs {wanted}."
        )
    if unused:
        warn_caller(f"The columns {list(form.values())} are read, and {unused} are not.")
    _check_lengths({name: table[name] for name in form.values()})
    columns = {part: column_values(table[name], f"The column {name!r}") for part, name in form.items()}
    _check_texts({form[part]: column for part, column in columns.items() if _holds_texts(part)})
    return columns


def _forms(head: str | None, present: list[Any]) -> list[Form]:
    """Every set of columns that `head` can train on, the plainest first."""
    texts = [{"text": "text"}, {"text": "sentence"}]
    pairs = [{"text": first, "pair": second} for first, second in _PAIR_NAMES]
    labels = [{"label": "label"}, {"label": "labels"}]
    scores = [*labels, {"label": "score"}]
    beside_ids = [name for name in ("attention_mask", "token_type_ids") if name in present]
    ids = [{name: name for name in ("input_ids", *beside_ids)}]
    negatives = [{name: name for name in present if _NEGATIVE.fullmatch(str(name))} or {"negative": "negative"}]
    language = texts + ids + _joined(texts + ids, labels)
    by_head = {
        "sequence-classification": _joined(texts + pairs + ids, scores),
        "token-classification": _joined(texts + ids, labels),
        "question-answering": [{name: name for name in ("question", "context", "answers")}],
        "masked-lm": language,
        "causal-lm": [{"messages": "messages"}, *language] if "messages" in present else language,
        "seq2seq-lm": [{"source": "source", "target": "target"}],
        "embedding": pairs + _joined(pairs, negatives + scores),
    }
    if head is None or head not in by_head:
        raise InputError(
            f"There is no built-in loss for head={head!r}. Load the model with one of "
            f"{', '.join(map(repr, by_head))}, or give your own loss to jf.training.make_step."
        )
    return by_head[head]


def _joined(inputs: list[Form], answers: list[Form]) -> list[Form]:
    return [given | answer for given in inputs for answer in answers]


def _as_table(data: Data) -> Mapping[str, Any]:
    if isinstance(data, Mapping):
        if any(map(_is_dataset, data.values())):
            raise InputError(f"The data holds the splits {list(data)}. Give one, such as data[{next(iter(data))!r}].")
        return data
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        return _columns_of_rows(data)
    if not is_table(data):
        raise InputError(
            f"The data is a {type(data).__name__}. Give a dict of columns, a list of dicts, a DataFrame "
            "or a datasets.Dataset."
        )
    if not _is_dataset(data):
        names = list(data.dtype.names if isinstance(data, np.ndarray) else getattr(data, "column_names", data.columns))
        if len(set(names)) < len(names):
            raise InputError(f"Two of the columns {names} have one name. Rename or drop one.")
        return {name: data[name] for name in names}
    if not hasattr(data, "__len__"):
        raise InputError("A stream cannot be shuffled whole. Give a part: Dataset.from_list(list(data.take(10_000))).")
    # A format only changes the type of the values. A transform, which is the format "custom", changes the values.
    return data[:] if data.format["type"] == "custom" else data.with_format(None)[:]


def _columns_of_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, list]:
    """A row that lacks a key gets None there, which is refused if that column is read."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _is_dataset(value: Any) -> bool:
    """Known by its attributes, so that `datasets` need not be installed."""
    return hasattr(value, "column_names") and hasattr(value, "with_format")


def _check_lengths(columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__") or not len(column):
            raise InputError(f"The column {name!r} is {column!r:.40}. Give a list with an item for each example.")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns' lengths are {lengths}. Make them equal.")


def _holds_texts(part: str) -> bool:
    return part in ("text", "pair", "source", "target") or bool(_NEGATIVE.fullmatch(part))


def _check_texts(columns: Mapping[str, list]) -> None:
    """Rows of ids may stand for texts, and are checked as they are laid out."""
    for name, column in columns.items():
        for index, item in enumerate(column):
            is_several = isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)
            if item is None or isinstance(item, float) or is_several:  # pandas has NaN for a missing text.
                raise InputError(f"Row {index} of {name!r} is {item!r:.40}. Give one text, or one row of ids.")
