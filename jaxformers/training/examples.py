"""A user's columns of data, checked and turned into rows and the targets that the model's head needs."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxformers.batching.rows import Rows, make_rows
from jaxformers.errors import InputError
from jaxformers.kernels.checks import check_range
from jaxformers.models.config import Config
from jaxformers.models.embedding import Recipe, kind_of, recipe_of
from jaxformers.models.model import Model
from jaxformers.models.parts import argument_of
from jaxformers.models.prompts import retrieval_prompts, unpooled_tokens
from jaxformers.text.codec import Codec
from jaxformers.text.tokenizer import Tokenizer, codec_of
from jaxformers.text.windows import ANSWER_WINDOW
from jaxformers.training.columns import Data, read_columns
from jaxformers.training.losses import IGNORED
from jaxformers.training.questions import answered_windows
from jaxformers.training.texts import TextReader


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
    unpooled: np.ndarray | None = None
    """How many of each row's first tokens are a prompt that the pooling leaves out."""

    @property
    def rows_each(self) -> int:
        return len(self.rows.lengths) // self.size


def read_examples(
    model: Model, data: Data, tokenizer: Tokenizer | None, max_length: int | None, *, verbatim: bool = False
) -> Examples:
    config, head = model.config, model.head_name
    if (kind := kind_of(model.head)) is not None:
        raise InputError(f"fit has no objective for a {type(kind).__name__} recipe. Give make_step a loss of your own.")
    if (argument := argument_of(model)) != "input_ids":
        raise InputError(f"fit reads texts, but this model takes {argument}. Give make_step a loss of your own.")
    columns = read_columns(data, head)
    size = len(next(iter(columns.values())))
    reader = TextReader.of(model, tokenizer, max_length, verbatim)
    recipe = (None if verbatim else recipe_of(model.head)) or Recipe(max_length=None)

    if head == "seq2seq-lm":
        targets = reader.rows(columns["target"], are_targets=True)
        return Examples(size, reader.rows(columns["source"]), targets=targets)
    if head == "embedding":
        return _embedded(reader, recipe, columns, size)
    if head == "question-answering":
        limit = reader.limit if max_length else min(reader.limit, ANSWER_WINDOW)
        return _questions(config, columns, reader.codec, limit)
    if "messages" in columns:
        return _chats(reader, columns["messages"])

    # As in a runner, a cross-encoder's prompt goes before a pair. Ids may be those of a pair.
    prompt = recipe.default_prompt if columns.keys() & {"pair", "input_ids"} else ""
    if "input_ids" in columns:
        columns = _without_padding(columns, per_token_labels=head != "sequence-classification")
        ids, types = reader.prompted(prompt, columns["input_ids"]), columns.get("token_type_ids")
        rows = reader.id_rows(ids, types, are_real="attention_mask" in columns)
    else:
        ends = head == "causal-lm" and "label" not in columns and not verbatim
        texts, end_token = reader.prompted(prompt, columns["text"]), _end_token(reader) if ends else None
        rows = reader.rows(texts, columns.get("pair"), end_token=end_token)
    if head == "sequence-classification":
        unpooled = _unpooled(reader, recipe, [prompt], size)
        return Examples(size, rows, row_labels=_row_labels(config, columns["label"]), unpooled=unpooled)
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


def _end_token(reader: TextReader) -> int | None:
    """What `generate` stops at. Without it after each text, a model learns never to stop."""
    own = None if reader.tokenizer is None else reader.tokenizer.eos_token_id
    ends = reader.config.eos_token_ids
    return own if own in ends or not ends else ends[0]


def _embedded(reader: TextReader, recipe: Recipe, columns: dict[str, list], size: int) -> Examples:
    """Scored pairs are two texts of one kind. Otherwise the first is a query, and the others are documents."""
    scores = _scores(columns.pop("label")) if "label" in columns else None
    query, document = retrieval_prompts(recipe) if scores is None else [recipe.default_prompt] * 2
    prompts = [query, *[document] * (len(columns) - 1)]
    texts = [text for pair in zip(prompts, columns.values(), strict=True) for text in reader.prompted(*pair)]
    return Examples(size, reader.rows(texts), row_labels=scores, unpooled=_unpooled(reader, recipe, prompts, size))


def _unpooled(reader: TextReader, recipe: Recipe, prompts: list[str], size: int) -> np.ndarray | None:
    counts = [unpooled_tokens(recipe, prompt, reader.tokenizer) for prompt in prompts]
    return np.repeat(counts, size) if any(counts) else None


def _chats(reader: TextReader, chats: list) -> Examples:
    encoded, limit, encoder = [], reader.limit, reader.codec.chats
    for index, messages in enumerate(chats):
        with _naming_row(index):
            # pandas holds a list from a Parquet file as an array.
            messages = messages.tolist() if isinstance(messages, np.ndarray) else messages
            replies = list(encoder.encode_replies(messages, trusted=reader.verbatim))
            if not any(one.is_reply.any() for one in replies):
                raise InputError('The chat has no reply to learn from. Add a message whose "role" is "assistant".')
        encoded += replies
    is_reply = np.concatenate([one.is_reply[:limit] for one in encoded])
    if not is_reply.any():
        raise InputError(f"No reply begins within max_length={limit} tokens. Raise it, or give shorter chats.")
    reader.count_cuts(sum(len(one.ids) > limit for one in encoded), "chats")
    rows = make_rows(reader.config, [one.ids[:limit] for one in encoded])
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
