"""Rows of different lengths, checked and held end to end."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import InputError
from jaxformers.kernels.checks import check_range
from jaxformers.models.config import Config
from jaxformers.models.inputs import id_limits, too_long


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


def seems_padded(rows: Sequence[Any], pad_id: int) -> bool:
    """Whether rows of ids look like a padded batch that has lost its mask. Only a mask could say for sure."""
    if len(rows) < 2 or not all(isinstance(row, list | tuple | np.ndarray) and len(row) for row in rows):
        return False
    if len(set(map(len, rows))) > 1:
        return False
    # The longest row of a batch has no padding, so only some rows end in the pad id.
    ends = [[np.array_equal(row[end], pad_id) for row in rows] for end in (0, -1)]
    return any(any(padded) and not all(padded) for padded in ends)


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
