"""A user's columns of data, checked and turned into rows and the targets that the model's head needs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxformers.batching.rows import Rows, make_rows, seems_padded
from jaxformers.errors import InputError, check_integer
from jaxformers.kernels.checks import check_range
from jaxformers.models.config import Config
from jaxformers.models.embedding import recipe_of
from jaxformers.models.model import Model
from jaxformers.text.codec import Codec
from jaxformers.text.tokenizer import Tokenizer, codec_of
from jaxformers.text.windows import ANSWER_WINDOW
from jaxformers.training.columns import Data, read_columns
from jaxformers.training.losses import IGNORED
from jaxformers.training.questions import answered_windows


class Masking(NamedTuple):
    """How to hide tokens afresh for each batch."""

    mask_id: int
    special_ids: np.ndarray
    vocab_size: int


class Examples(NamedTuple):
    size: int
    rows: Rows
    """One for each example. For embedding, the examples' pairs follow, and then each column of negatives."""
    row_labels: np.ndarray | None = None
    """Each example's class, its outputs, its pair's score, or its answer's first and last token."""
    token_labels: np.ndarray | None = None
    """What each token's logits should give, end to end like the rows' ids."""
    masking: Masking | None = None
    targets: Rows | None = None
    """What an encoder-decoder should make of each row."""

    @property
    def rows_each(self) -> int:
        return len(self.rows.lengths) // self.size


def read_examples(model: Model, data: Data, tokenizer: Tokenizer | None, max_length: int | None) -> Examples:
    config, head = model.config, model.head_name
    columns = read_columns(data, head)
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
        scores = _scores(columns.pop("label")) if "label" in columns else None
        texts = [text for column in columns.values() for text in column]
        return Examples(size, _rows(config, texts, None, tokenizer, limit), row_labels=scores)
    if head == "question-answering":
        return _questions(config, columns, _codec(tokenizer), limit if max_length else min(limit, ANSWER_WINDOW))
    if "messages" in columns:
        return _chats(config, columns["messages"], _codec(tokenizer), limit)

    if "input_ids" in columns:
        columns = _without_padding(columns, per_token_labels=head != "sequence-classification")
    texts = columns.get("input_ids") or columns["text"]
    rows = _rows(config, texts, columns.get("pair"), tokenizer, limit, types=columns.get("token_type_ids"))
    if head == "sequence-classification":
        return Examples(size, rows, row_labels=_row_labels(config, columns["label"]))
    if head == "masked-lm" and "label" not in columns:
        if tokenizer is None or tokenizer.mask_token_id is None:
            raise InputError("Masking needs a tokenizer= with a mask token. Or mask the ids, and give their 'label'.")
        special = np.array(sorted(codec_of(tokenizer).special_ids))
        return Examples(size, rows, masking=Masking(tokenizer.mask_token_id, special, config.vocab_size))
    labels = _token_labels(config, head, columns["label"], rows) if "label" in columns else rows.ids
    return _predicting_tokens(rows, labels, next_token=head == "causal-lm")


def is_regression(config: Config) -> bool:
    return config.problem_type == "regression" or (config.problem_type is None and len(config.labels) == 1)


def _predicting_tokens(rows: Rows, labels: np.ndarray, next_token: bool) -> Examples:
    if next_token:
        labels = np.roll(labels, -1)
        labels[np.cumsum(rows.lengths) - 1] = IGNORED
    if (labels == IGNORED).all():
        raise InputError("No token has anything to predict. Give labels other than -100, or longer texts.")
    return Examples(len(rows.lengths), rows, token_labels=labels)


def _questions(config: Config, columns: dict[str, list], codec: Codec, limit: int) -> Examples:
    """Each window over a context is an example."""
    answered = []
    for index, example in enumerate(zip(columns["question"], columns["context"], columns["answers"], strict=True)):
        with _naming_row(index):
            answered += list(answered_windows(codec, *example, limit))
    windows, answers = zip(*answered, strict=True)
    types = [window.token_type_ids for window in windows] if config.type_vocab_size > 1 else None
    rows = make_rows(config, [window.ids for window in windows], types)
    return Examples(len(windows), rows, row_labels=np.array(answers, np.int32))


def _chats(config: Config, chats: list, codec: Codec, limit: int) -> Examples:
    encoded = []
    for index, messages in enumerate(chats):
        with _naming_row(index):
            replies = list(codec.encode_replies(messages))
            if not any(one.is_reply.any() for one in replies):
                raise InputError('The chat has no reply to learn from. Add a message whose "role" is "assistant".')
        encoded += replies
    is_reply = np.concatenate([one.is_reply[:limit] for one in encoded])
    if not is_reply.any():
        raise InputError(f"No reply begins within max_length={limit} tokens. Raise it, or give shorter chats.")
    if cut := sum(len(one.ids) > limit for one in encoded):
        warnings.warn(f"{cut} of the chats were cut to {limit} tokens.", stacklevel=4)
    rows = make_rows(config, [one.ids[:limit] for one in encoded])
    return _predicting_tokens(rows, np.where(is_reply, rows.ids, IGNORED).astype(np.int32), next_token=True)


@contextlib.contextmanager
def _naming_row(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Row {index}: {error}") from None


def _without_padding(columns: dict[str, list], per_token_labels: bool) -> dict[str, list]:
    """A tokenized data set's columns, with only the tokens that its mask keeps."""
    if "attention_mask" not in columns:
        return columns
    masks, kept = columns["attention_mask"], dict(columns)
    for name in columns.keys() - ({"attention_mask"} if per_token_labels else {"attention_mask", "label"}):
        try:
            rows = zip(columns[name], masks, strict=True)
            kept[name] = [[value for value, real in zip(row, mask, strict=True) if real] for row, mask in rows]
        except (TypeError, ValueError):
            raise InputError(f"Each row of {name!r} needs a value for each one of its 'attention_mask'.") from None
    return kept


def _codec(tokenizer: Tokenizer | None) -> Codec:
    if tokenizer is None:
        raise InputError("Training on text needs tokenizer=, from jf.load_tokenizer.")
    return codec_of(tokenizer)


def _rows(
    config: Config,
    texts: list,
    pairs: list | None,
    tokenizer: Tokenizer | None,
    limit: int,
    are_targets: bool = False,
    types: list | None = None,
) -> Rows:
    if pairs is None and not any(isinstance(text, str) for text in texts):
        rows = make_rows(config, texts, types if config.type_vocab_size > 1 else None)
        if tokenizer is not None and seems_padded(texts, tokenizer.pad_token_id or 0):
            warnings.warn(
                "The rows of ids seem padded, and padding is trained on. Give only real tokens.", stacklevel=4
            )
    else:
        codec = _codec(tokenizer).for_targets if are_targets else _codec(tokenizer)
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


def _scores(column: list) -> np.ndarray:
    try:
        scores = np.array(column, np.float32).reshape(len(column))
    except (TypeError, ValueError):
        raise InputError(f"Give each pair one number as its score. The first has {column[0]!r:.40}.") from None
    if (outside := np.flatnonzero(~(np.abs(scores) <= 1))).size:
        raise InputError(
            f"Row {outside[0]} has the score {column[outside[0]]}, but a cosine is from -1 to 1. "
            "Scale the scores, as by dividing those from 0 to 5 by 5."
        )
    return scores


def _token_labels(config: Config, head: str | None, column: list, rows: Rows) -> np.ndarray:
    for index, (labels, length) in enumerate(zip(column, rows.lengths, strict=True)):
        if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != length:
            raise InputError(
                f"Row {index} has {length} tokens, special ones included, but the label {labels!r:.40}. "
                "Give one for each token, with -100 for those to leave out. A language model needs no such column."
            )
    names = config.labels if head == "token-classification" else ()
    return _classes(_as_numbers([label for row in column for label in row], names), len(names) or config.vocab_size)
