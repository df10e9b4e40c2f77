"""Examples packed into short lines, in very few shapes.

Attention's backward pass is dense over a line, so lines are only as long as the rows require. And a training step
takes seconds to compile, so one shape is chosen to fit most batches, and one more for the rest.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxformers.batching.packing import Packed, bucket, fill_lines
from jaxformers.batching.rows import Rows, ranks
from jaxformers.training.examples import Examples, Masking
from jaxformers.training.losses import IGNORED

_SHORTEST_LINE = 64
_SAMPLED_BATCHES = 512
# With fewer batches than this, padding them all to the largest costs less than compiling a second shape.
_FEW_BATCHES = 128
_MASKED_SHARE = 0.15


class Batch(NamedTuple):
    """Parts of one shape, end to end along each array's first axis."""

    packed: Packed
    labels: Any
    shares: Any
    """What each label's loss counts towards its part's: zero at padding, and such that the parts' mean is exact."""
    targets: Packed | None
    """For an encoder-decoder. Each is in the same line as its source."""
    present: Any
    """Whether each of a part's rows is there. A short batch lacks some."""
    unpooled: Any = None
    """For each of a part's rows, as in `Examples`."""


class Batcher:
    def __init__(
        self, examples: Examples, batches: Iterable[np.ndarray], parts: int = 1, line_multiple: int = 1
    ) -> None:
        """`batches` are the members of those to come. The first is the largest."""
        batches = list(itertools.islice(batches, _SAMPLED_BATCHES))
        self._examples, self._parts, self._multiple = examples, parts, line_multiple
        self._slots = -(-len(batches[0]) // parts)
        self._starts, lengths = examples.rows.starts, examples.rows.lengths
        if (targets := examples.targets) is not None:
            # A line of targets is so many times shorter than one of sources, and a target counts so many times.
            self._ratio = max(int(lengths.max() // targets.lengths.max()), 1)
            self._target_starts, lengths = targets.starts, np.maximum(lengths, self._ratio * targets.lengths)
        self._sizes = lengths

        sample = [self._rows_by_part(members) for members in batches]
        share = 1 if len(batches) < _FEW_BATCHES else 0.85
        longest = [max(lengths[rows[rows >= 0]].max(initial=0) for rows in batch) for batch in sample]

        def shape(longest_row: Any, share: float) -> tuple[int, int]:
            """Room for this share of the batches whose rows are no longer."""
            length = bucket(max(int(longest_row), _SHORTEST_LINE), 2**31)
            fitting = [batch for batch, own in zip(sample, longest, strict=True) if own <= length]
            counts = [max(len(self._lines(rows, length)) for rows in batch) for batch in fitting]
            return int(np.quantile(counts, share, method="higher")), length

        self._shapes = (shape(np.quantile(longest, share, method="higher"), share), shape(lengths.max(), 1))

    def __call__(self, members: np.ndarray, rng: np.random.Generator) -> tuple[Batch, int]:
        """The batch of these examples, and how many labels it holds."""
        by_part = self._rows_by_part(members)
        longest = self._sizes[by_part[by_part >= 0]].max()
        for count, length in self._shapes:
            lines = [self._lines(rows, length) for rows in by_part]
            if longest <= length and max(map(len, lines)) <= count:
                break
        while count < max(map(len, lines)):  # Larger than any in the sample.
            count += -(-count // 3)
        shape = (count + -count % self._multiple, length)

        parts = [self._part(rows, own, shape, rng) for rows, own in zip(by_part, lines, strict=True)]
        packed, labels, counted, targets, present = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        total = int(np.sum(counted))
        shares = np.where(counted, self._parts / max(total, 1), 0).astype("f")
        unpooled = None if self._examples.unpooled is None else self._examples.unpooled[by_part].ravel()
        return Batch(packed, labels, shares, targets, present, unpooled), total

    def _rows_by_part(self, members: np.ndarray) -> np.ndarray:
        """[parts, rows], with -1 where a short batch has no example."""
        padded = np.pad(members, (0, self._parts * self._slots - len(members)), constant_values=-1)
        rows, size = padded.reshape(self._slots, self._parts).T, self._examples.size
        return np.hstack([np.where(rows >= 0, rows + column * size, -1) for column in range(self._examples.rows_each)])

    def _lines(self, rows: np.ndarray, length: int) -> list[np.ndarray]:
        """For each line, the places in `rows` of those that it holds."""
        slots = np.flatnonzero(rows >= 0)
        return [slots[line] for line in fill_lines(self._sizes[rows[slots]], length)]

    def _part(
        self, rows: np.ndarray, lines: list[np.ndarray], shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Any, ...]:
        """The packed rows, their labels, which of those count, any packed targets, and which rows are there."""
        examples, targets = self._examples, None
        packed, places = _laid_out(examples.rows, self._starts, rows, lines, shape)
        members, counted = rows[: self._slots], None
        if examples.targets is not None:
            shorter = (shape[0], shape[1] // self._ratio)
            targets, _ = _laid_out(examples.targets, self._target_starts, rows, lines, shorter)
            labels = np.where(targets.rows >= 0, targets.ids, IGNORED).astype(np.int32)
        elif examples.masking is not None:
            ids, labels = _mask(packed.ids, packed.rows >= 0, examples.masking, rng)
            packed = packed._replace(ids=ids)
        elif examples.token_labels is not None:
            labels = np.where(packed.rows >= 0, examples.token_labels[places], IGNORED).astype(np.int32)
        elif examples.row_labels is not None:
            labels = examples.row_labels[members]
            is_class = labels.dtype == np.int32 and labels.ndim == 1
            counted = (members >= 0) & (labels != IGNORED if is_class else True)
        else:
            labels = np.arange(self._slots, dtype=np.int32)  # Each text should pick its own pair.
            counted = members >= 0
        if counted is None:
            counted = labels != IGNORED
        return packed, labels, counted, targets, rows >= 0


def _laid_out(
    every: Rows, starts: np.ndarray, rows: np.ndarray, lines: list[np.ndarray], shape: tuple[int, int]
) -> tuple[Packed, np.ndarray]:
    """Some of `every` row in their lines, and where among the ids of `every` each token came from."""
    places, owner = np.zeros(shape, np.int64), np.full(shape, -1, np.int32)
    indices = np.zeros(shape, np.int32)
    for index, slots in enumerate(lines):
        lengths = every.lengths[rows[slots]]
        filled = (index, slice(lengths.sum()))
        indices[filled] = ranks(lengths)
        places[filled] = np.repeat(starts[rows[slots]], lengths) + indices[filled]
        owner[filled] = np.repeat(slots, lengths)

    def spread(values: Any) -> Any:
        return None if values is None else np.where(owner >= 0, values[places], 0).astype(np.int32)

    return Packed(spread(every.ids), spread(every.positions), owner, indices, spread(every.types)), places


def _mask(ids: np.ndarray, real: np.ndarray, masking: Masking, rng: np.random.Generator) -> tuple[Any, Any]:
    """BERT's recipe: of the chosen tokens, eight in ten are masked, one is replaced at random, and one is kept."""
    chosen = real & ~np.isin(ids, masking.special_ids) & (rng.random(ids.shape) < _MASKED_SHARE)
    fate, random_ids = rng.random(ids.shape), rng.integers(masking.vocab_size, size=ids.shape)
    hidden = np.select([chosen & (fate < 0.8), chosen & (fate < 0.9)], [masking.mask_id, random_ids], ids)
    return hidden.astype(np.int32), np.where(chosen, ids, IGNORED).astype(np.int32)


def in_batches(order: np.ndarray, size: int) -> list[np.ndarray]:
    return [order[start : start + size] for start in range(0, len(order), size)]
