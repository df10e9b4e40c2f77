"""A user's columns of data, checked and turned into rows and the targets that the model's head needs."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxformers.batching.rows import Rows, make_rows, seems_padded
from jaxformers.errors import InputError, check_integer, suggest
from jaxformers.kernels.checks import check_range
from jaxformers.models.config import Config
from jaxformers.models.embedding import recipe_of
from jaxformers.models.model import Model
from jaxformers.text.tokenizer import Tokenizer, codec_of
from jaxformers.training.losses import IGNORED

# For each head, the columns that it needs and those that it may have.
_COLUMNS = {
    "sequence-classification": (("text", "label"), ("pair",)),
    "token-classification": (("text", "label"), ()),
    "masked-lm": (("text",), ("label",)),
    "causal-lm": (("text",), ("label",)),
    "seq2seq-lm": (("source", "target"), ()),
    "embedding": (("text", "pair"), ()),
}


class Masking(NamedTuple):
    """How to hide tokens afresh for each batch."""

    mask_id: int
    special_ids: np.ndarray
    vocab_size: int


class Examples(NamedTuple):
    size: int
    rows: Rows
    """One for each example. For embedding, these are followed by one for each example's pair."""
    row_labels: np.ndarray | None = None
    token_labels: np.ndarray | None = None
    """What each token's logits should give, end to end like the rows' ids."""
    masking: Masking | None = None
    targets: Rows | None = None
    """What an encoder-decoder should make of each row."""


def read_examples(model: Model, data: Any, tokenizer: Tokenizer | None, max_length: int | None) -> Examples:
    config, head = model.config, model.head_name
    columns = _columns(data, head)
    size = len(next(iter(columns.values())))
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must come from jf.load_tokenizer, not be a {type(tokenizer).__name__}.")
    recipe = recipe_of(model.head) if head == "embedding" else None
    limit = recipe.max_length if recipe and recipe.max_length else config.max_length
    if max_length is not None:
        limit = check_integer("max_length", max_length, 1, config.max_length)

    if head == "seq2seq-lm":
        targets = _rows(config, columns["target"], None, tokenizer, limit, are_targets=True)
        return Examples(size, _rows(config, columns["source"], None, tokenizer, limit), targets=targets)
    if head == "embedding":
        return Examples(size, _rows(config, columns["text"] + columns["pair"], None, tokenizer, limit))
    rows = _rows(config, columns["text"], columns.get("pair"), tokenizer, limit)
    if head == "sequence-classification":
        return Examples(size, rows, row_labels=_row_labels(config, columns["label"]))
    if head == "masked-lm" and "label" not in columns:
        if tokenizer is None or tokenizer.mask_token_id is None:
            raise InputError("Masking needs a tokenizer= with a mask token. Or mask the ids, and give their 'label'.")
        special = np.array(sorted(codec_of(tokenizer).special_ids))
        return Examples(size, rows, masking=Masking(tokenizer.mask_token_id, special, config.vocab_size))
    labels = _token_labels(config, head, columns["label"], rows) if "label" in columns else rows.ids
    if head == "causal-lm":
        labels = np.roll(labels, -1)
        labels[np.cumsum(rows.lengths) - 1] = IGNORED
    if (labels == IGNORED).all():
        raise InputError("No token has anything to predict. Give labels other than -100, or longer texts.")
    return Examples(size, rows, token_labels=labels)


def is_regression(config: Config) -> bool:
    return config.problem_type == "regression" or (config.problem_type is None and len(config.labels) == 1)


def _columns(data: Any, head: str | None) -> dict[str, list]:
    if head is None or head not in _COLUMNS:
        raise InputError(
            f"There is no built-in loss for head={head!r}. Load the model with one of "
            f"{', '.join(map(repr, _COLUMNS))}, or give your own loss to jf.training.make_step."
        )
    needed, optional = _COLUMNS[head]
    form = "{" + ", ".join(f"{name!r}: [...]" for name in needed) + "}"
    if not isinstance(data, Mapping):
        raise InputError(f"The data is a {type(data).__name__}. Give a dict of columns: {form}.")
    if unused := data.keys() - {*needed, *optional}:
        name = unused.pop()
        raise InputError(f"The {head!r} head has no use for {name!r}.{suggest(name, needed + optional)} Give {form}.")
    if missing := [name for name in needed if name not in data]:
        raise InputError(f"The data has no column {missing[0]!r}. The {head!r} head needs {form}.")
    for name, column in data.items():
        if isinstance(column, str | bytes) or not hasattr(column, "__len__") or not len(column):
            raise InputError(f"The column {name!r} is {column!r:.40}. Give a list with an item for each example.")
    lengths = {name: len(column) for name, column in data.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns' lengths are {lengths}. Make them equal.")
    return {name: list(column) for name, column in data.items()}


def _rows(
    config: Config, texts: list, pairs: list | None, tokenizer: Tokenizer | None, limit: int, are_targets: bool = False
) -> Rows:
    if pairs is None and not any(isinstance(text, str) for text in texts):
        rows = make_rows(config, texts)
        if tokenizer is not None and seems_padded(texts, tokenizer.pad_token_id or 0):
            warnings.warn(
                "The rows of ids seem padded, and padding is trained on. Give only real tokens.", stacklevel=4
            )
    elif tokenizer is None:
        raise InputError("Training on text or pairs needs tokenizer=. Or give rows of token ids.")
    else:
        codec = codec_of(tokenizer).for_targets if are_targets else codec_of(tokenizer)
        encoded = codec.encode_rows(texts, pairs, max_length=limit)
        if encoded.truncated:
            warnings.warn(f"{encoded.truncated} of the texts were cut to {limit} tokens.", stacklevel=4)
        rows = make_rows(config, encoded.ids, encoded.types if config.type_vocab_size > 1 else None)
    unfit = (rows.lengths == 0) | (rows.lengths > limit)
    if unfit.any():
        row = unfit.argmax()
        raise InputError(f"Row {row} has {rows.lengths[row]} tokens. Give from 1 to max_length={limit}.")
    return rows


def _as_numbers(labels: list, names: tuple[str, ...]) -> np.ndarray:
    numbers = {name: index for index, name in enumerate(names)}
    for label in labels:
        if isinstance(label, str) and label not in numbers:
            raise InputError(
                f"The model has no label {label!r}, only {', '.join(names[:20]) or 'token ids'}. "
                'Give numbers, or name the labels when loading: config={"id2label": {0: ...}}.'
            )
    try:
        array = np.array([numbers[label] if isinstance(label, str) else label for label in labels])
    except ValueError:
        raise InputError("The labels differ in shape. Give the same number of values for each.") from None
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError("A label is missing or not finite. Give each a number or a label's name.")
    return array


def _classes(labels: np.ndarray, count: int) -> np.ndarray:
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise InputError(f"The labels are {labels.dtype}{list(labels.shape)}. Give whole numbers below {count}.")
    check_range("label", labels.astype(np.int64), count, "the number of classes", where=labels != IGNORED)
    return labels.astype(np.int32)


def _row_labels(config: Config, column: list) -> np.ndarray:
    """Classes as [examples] integers; anything else as [examples, outputs] floats."""
    labels, count = _as_numbers(column, config.labels), len(config.labels)
    one_class = labels.ndim == 1 and config.problem_type is None and count > 1
    if one_class or config.problem_type == "single_label_classification":
        return _classes(labels, count)
    if labels.size != len(labels) * count:
        raise InputError(f"The labels have shape {labels.shape}, but the model has {count} outputs. Give each a value.")
    if not is_regression(config) and (outside := labels[(labels < 0) | (labels > 1)]).size:
        raise InputError(f"A label holds {outside[0]}. With several labels a row, give each class 0 or 1.")
    return labels.reshape(-1, count).astype(np.float32)


def _token_labels(config: Config, head: str | None, column: list, rows: Rows) -> np.ndarray:
    for index, (labels, length) in enumerate(zip(column, rows.lengths, strict=True)):
        if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != length:
            raise InputError(
                f"Row {index} has {length} tokens, special ones included, but the label {labels!r:.40}. "
                "Give one for each token, with -100 for those to leave out."
            )
    names = config.labels if head == "token-classification" else ()
    return _classes(_as_numbers([label for row in column for label in row], names), len(names) or config.vocab_size)
