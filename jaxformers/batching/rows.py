"""Rows of different lengths, checked and held end to end."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import InputError
from jaxformers.kernels.checks import check_range
from jaxformers.models.config import Config
from jaxformers.models.inputs import id_limits, too_long
from jaxformers.text.tokenizer import Tokenizer


class Rows(NamedTuple):
    lengths: np.ndarray
    ids: np.ndarray
    types: np.ndarray | None
    positions: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


def joined(parts: Sequence[Rows]) -> Rows:
    """All of them have segment ids, or none has."""
    return Rows._make(None if field[0] is None else np.concatenate(field) for field in zip(*parts, strict=True))


def ranks(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2... within each of several runs: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def refuse_padding(rows: Sequence[Any], config: Config, tokenizer: Tokenizer | None, mend: str) -> None:
    """Refuse rows of ids that look like a padded batch that has lost its mask. Only a mask could say for sure."""
    if not all(isinstance(row, list | tuple | np.ndarray) and np.shape(row[:1]) == (1,) for row in rows):
        return
    if len(set(map(len, rows))) != 1:
        return
    stated = config.pad_token_id if tokenizer is None else tokenizer.pad_token_id
    pad, starts_and_ends = stated or 0, [config.bos_token_id, *config.eos_token_ids]
    only_pads = stated is not None and stated not in starts_and_ends
    for last, inner in ((0, 1), (-1, -2)):
        padded = [row for row in rows if np.array_equal(row[last], pad)]
        is_repeated = any(len(row) > 1 and np.array_equal(row[inner], pad) for row in padded)
        # The longest row of a batch has no padding. An id that is also text, like GPT-2's 0, ends a few by chance.
        are_some = 0 < len(padded) < len(rows) and (only_pads or 4 * len(padded) >= len(rows))
        if is_repeated or are_some:
            raise InputError(f"These rows seem padded with the id {pad}, which would be read as text. {mend}")


def make_rows(
    config: Config,
    ids: Sequence[Any],
    types: Sequence[Any] | None = None,
    positions: Sequence[Any] | None = None,
) -> Rows:
    lengths, flat_ids = _flatten("input_ids", ids, config)
    if lengths.max(initial=0) > config.max_length:
        raise too_long("A row", lengths.max(), config.max_length)

    def beside_ids(name: str, rows: Sequence[Any]) -> np.ndarray:
        own_lengths, flat = _flatten(name, rows, config)
        if len(own_lengths) != len(lengths):
            raise InputError(f"{name} has {len(own_lengths)} rows for {len(lengths)} of ids. Make them equal.")
        if (own_lengths != lengths).any():
            row = (own_lengths != lengths).argmax()
            raise InputError(f"Row {row} of {name} has {own_lengths[row]} values for {lengths[row]} ids.")
        return flat

    return Rows(
        lengths,
        flat_ids,
        None if types is None else beside_ids("token_type_ids", types),
        ranks(lengths) + config.first_position if positions is None else beside_ids("position_ids", positions),
    )


def _flatten(name: str, rows: Sequence[Any], config: Config) -> tuple[np.ndarray, np.ndarray]:
    try:
        lists = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        lengths = np.fromiter(map(len, lists), np.int64)
        flat = np.array(list(itertools.chain.from_iterable(lists)))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a list of rows, each a list of integers: [[1, 2], [3]].") from None
    if flat.size and (flat.ndim != 1 or not np.issubdtype(flat.dtype, np.integer)):
        raise InputError(f"Each row of {name} must be a flat list of integers, not of {flat.dtype}{flat.shape[1:]}.")
    check_range(name, flat, *id_limits(config)[name])
    return lengths, flat.astype(np.int32)
