"""How closely two runs of a model agree, and the inputs on which that is tried."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxformers.errors import InputError
from jaxformers.models.inputs import takes_decoder_inputs
from jaxformers.models.made_up_inputs import made_up_media
from jaxformers.models.model import Model
from jaxformers.models.parts import argument_of
from jaxformers.text.checks import checked_texts
from jaxformers.text.tokenizer import Tokenizer

# For float32, on the largest error. For the others, which round every product, on the relative error.
TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05, "int8": 0.25, "int4": 0.5}
# GPT-2 has activations near 3000, where float32 itself moves in steps of 2.4e-4.
_LARGE = 100
OUTPUTS = ("pooler_output", "embedding", "logits", "start_logits", "end_logits")

_TEXTS = (
    "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote the weather down in her book.",
    "Is 17 a prime number?",
    "Order #4821 (3 items, $59.90) left Zürich on 2 May; the café in São Paulo still hasn't received it!",
    "A compiler turns source code into instructions that a machine can run, and rejects what it cannot understand.",
)

Row = dict[str, np.ndarray]
"""One unpadded row of a model's inputs or outputs, by name."""


@dataclass(frozen=True)
class Difference:
    """How far one layer or output is from its reference. The last two figures are means over tokens."""

    name: str
    max_error: float
    scaled_error: float
    """The same, but at a value above 100 the error counts per 100 of that value."""
    relative_error: float
    cosine: float


def is_within(difference: Difference, dtype: str, tolerance: float) -> bool:
    return (difference.scaled_error if dtype == "float32" else difference.relative_error) <= tolerance


class Tally:
    """Gathers differences row by row, since all the logits of many texts would not fit in memory."""

    def __init__(self) -> None:
        self._figures: dict[str, list[np.ndarray]] = {}
        self._scores: dict[str, list[np.ndarray]] = {}

    def add(self, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
        if unmatched := [name for name in actual if name not in expected]:
            raise InputError(
                f"The reference gives no {unmatched[0]}, so that could not be compared. "
                "Give the checkpoint that this model was made from."
            )
        for name in actual:
            if actual[name].shape != expected[name].shape:
                raise InputError(
                    f"{name} has shape {actual[name].shape}, but the reference's has {expected[name].shape}. "
                    "Give the checkpoint that this model was made from."
                )
            both = np.stack([actual[name], expected[name]]).astype(np.float64)
            figures = self._figures.setdefault(name, [])
            if name.endswith("logits") and both.ndim == 2:
                # A row's few scores may all be near zero, so those of all rows count as one vector.
                self._scores.setdefault(name, []).append(both)
            else:
                figures.append(_figures(*both))

    def differences(self) -> tuple[Difference, ...]:
        found = []
        for name, figures in self._figures.items():
            errors, scaled, relative, cosines = np.hstack(figures or [_figures(*np.hstack(self._scores[name]))])
            found.append(Difference(name, *map(float, (errors.max(), scaled.max(), relative.mean(), cosines.mean()))))
        return tuple(found)


def _figures(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """[4, vectors]: the figures of a `Difference`, for each vector."""
    actual, expected = np.atleast_2d(actual, expected)
    with np.errstate(invalid="ignore"):
        ours, theirs, gap = (np.linalg.norm(x, axis=-1) for x in (actual, expected, actual - expected))
        cosines = np.where(gap == 0, 1, (actual * expected).sum(-1) / np.maximum(ours * theirs, 1e-30))
        errors = np.abs(actual - expected)
        scaled = errors / np.maximum(1, np.abs(expected) / _LARGE)
        return np.stack([errors.max(-1), scaled.max(-1), gap / np.maximum(theirs, 1e-30), cosines])


def trial_rows(model: Model, tokenizer: Tokenizer | None, texts: Iterable[str] | None = None) -> list[Row]:
    """The given texts; or the built-in ones; or, with no tokenizer, seeded random ids."""
    config = model.config
    rows: Sequence[Any]
    if (argument := argument_of(model)) == "pixel_values":
        if texts is not None:
            raise InputError("This model reads images, and is compared on made-up ones. Leave the texts out.")
        return [{argument: image} for image in made_up_media(model, 2)]
    if tokenizer is not None:
        given = checked_texts(_TEXTS if texts is None else texts, "texts")
        batch = tokenizer(given, max_length=config.max_length) if given else {"input_ids": (), "attention_mask": ()}
        rows = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    elif texts is None:
        # RoBERTa's positions skip its pad id, which is among the first few.
        ids = np.random.default_rng(0).integers(min(4, config.vocab_size - 1), config.vocab_size, (3, 24), np.int32)
        rows = [row[: min(length, config.max_length)] for row, length in zip(ids, (24, 5, 13), strict=True)]
    else:
        raise InputError("Texts need a tokenizer, and this model has none. Pass tokenizer=, or leave the texts out.")
    trial = [{"input_ids": row} for row in rows if len(row)]
    if not trial:
        raise InputError("There are no tokens to compare on. Give at least one text that is not empty.")
    if config.type_vocab_size > 1:
        for row in trial:
            row["token_type_ids"] = np.zeros_like(row["input_ids"])
        if texts is None:  # Or the second segment's embedding would go untried.
            last = trial[-1]["token_type_ids"]
            last[len(last) // 2 :] = 1
    if takes_decoder_inputs(model):
        for row in trial:
            row["decoder_input_ids"] = np.insert(row["input_ids"][:-1], 0, config.decoder_start_token_id or 0)
    if argument == "input_features":
        for row, sound in zip(trial, itertools.cycle(made_up_media(model, 2))):
            del row["input_ids"]
            row[argument] = sound
    return trial


def length_of(row: Row) -> int:
    """Of its ids, if it has any."""
    return len(row.get("input_ids", row.get("decoder_input_ids", ())))


def padded(rows: Sequence[Row], length: int | None = None) -> dict[str, np.ndarray]:
    lengths = np.array(list(map(length_of, rows)))
    real = np.arange(length or lengths.max()) < lengths[:, None]
    batch = {name: np.zeros(real.shape, np.int32) for name in rows[0] if name.endswith("_ids")}
    for name, array in batch.items():
        array[real] = np.concatenate([row[name] for row in rows])
    masks = [name.replace("input_ids", "attention_mask") for name in batch if name.endswith("input_ids")]
    media = {name: np.stack([row[name] for row in rows]) for name in rows[0] if name not in batch}
    return batch | media | dict.fromkeys(masks, real.astype(np.int32))


def unpadded(outputs: Mapping[str, Any], rows: Sequence[Row]) -> list[Row]:
    """Each row's share of a batch's outputs."""
    arrays = {name: np.asarray(value) for name, value in outputs.items() if value is not None}
    by_token = {name for name, array in arrays.items() if array.ndim == 3 or name.endswith("_logits")}
    if "input_ids" not in rows[0]:  # An image or a sound has no padding.
        by_token = {name for name in by_token if length_of(rows[0]) and not name.startswith("encoder ")}
    return [
        {name: array[i, : length_of(row)] if name in by_token else array[i] for name, array in arrays.items()}
        for i, row in enumerate(rows)
    ]
