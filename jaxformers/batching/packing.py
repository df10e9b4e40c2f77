"""Packing rows side by side into lines, so that almost no place is padding.

A batch is a power-of-two number of lines, of a length from a short ladder. On a CPU, only full lines go together. So
whatever the rows, only a few shapes are ever compiled.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxformers.batching.rows import Rows, ranks
from jaxformers.kernels.device import on_accelerator
from jaxformers.layers.specs import FramesSpec, PatchesSpec
from jaxformers.layers.tokens import Tokens
from jaxformers.threads import thread_count

_LINE = 512
# A row counts as at least this long, which bounds the rows in a batch, and so the size of its result.
_SHORTEST = 4
_HARMLESS_PADDING = 0.02


class Packed(NamedTuple):
    """What the compiled program receives: [lines, length] arrays, with `rows` -1 at padding."""

    ids: Any
    positions: Any
    rows: Any
    indices: Any
    types: Any
    media: Any = None
    """An image or a spectrogram for each line, which is then one row."""

    @classmethod
    def of_media(cls, spec: PatchesSpec | FramesSpec, media: np.ndarray) -> "Packed":
        rows, indices = np.indices((len(media), spec.tokens(media.shape)), np.int32)
        return cls(np.zeros_like(rows), indices, rows, indices, None, media)

    @property
    def row_count(self) -> int:
        return -(-self.ids.size // _SHORTEST) if self.media is None else len(self.media)

    def tokens(self, shares_long_lines: bool = False) -> Tokens:
        """The functions here give a long line to one row, but other code may lay out rows otherwise."""
        one_row = self.media is not None or (self.ids.shape[1] > _LINE and not shares_long_lines)
        places = (self.positions, self.rows, self.indices, self.row_count)
        return Tokens(self.ids, *places, self.types, one_row=one_row, media=self.media)


class Batch(NamedTuple):
    packed: Packed
    members: np.ndarray
    """The index, among the input rows, of each row of the batch."""
    starts: np.ndarray
    """Where each of them starts in the flattened batch."""


def bucket(length: int, limit: int) -> int:
    """The next length on the ladder, which never passes `limit`."""
    step = 16 if length <= 64 else 32 if length <= _LINE else 2 ** (length.bit_length() - 3)
    return min(-(-length // step) * step, limit)


def tokens_per_batch() -> int:
    """A CPU's products are at full speed with some 256 rows for each thread, which stay in that core's cache."""
    if on_accelerator():
        return 16384
    return min(max(256 << (thread_count() - 1).bit_length(), _LINE), 8192)


def pack(rows: Rows, limit: int, *, shards: int = 1, full_lines_only: bool = False) -> Iterator[Batch]:
    """Batches that hold every row once. `limit` is the length of the longest row allowed.

    With `shards`, each batch has a multiple of so many lines, evenly filled, for as many devices.
    `full_lines_only` is for work done once, where compiling a further shape costs more than padding does.
    """
    limit = max(limit, _SHORTEST)
    full = min(_LINE, limit)
    sizes = np.maximum(rows.lengths, _SHORTEST)
    if shards > 1:
        lines = fill_lines(sizes, min(full, bucket(-(-int(sizes.sum()) // shards) + int(sizes.max(initial=0)), limit)))
        yield from _in_batches(rows, lines, sizes, limit, shards)
        return
    if on_accelerator() and not full_lines_only:
        yield from _in_batches(rows, fill_lines(sizes, full), sizes, limit, shards)
        return
    lines, full_lines = fill_lines(sizes, full), []
    lengths = [bucket(int(sizes[line].sum()), limit) for line in lines]
    # Otherwise the odd lines of a long file would meet every shape in the end, each with a program that takes memory.
    pads_odd_lines = sum(max(full - length, 0) for length in lengths) <= _HARMLESS_PADDING * sum(lengths)
    for line, length in zip(lines, lengths, strict=True):
        if full_lines_only or (pads_odd_lines and length < full):
            yield _batch(rows, [line], max(length, full))
        elif length == full:
            full_lines.append(line)
        else:
            yield _batch(rows, [line], length)
    if full_lines:
        yield from _in_batches(rows, full_lines, sizes, limit, shards)


def usual_batches(limit: int, longest: int, *, shards: int = 1, has_types: bool = False) -> Iterator[Packed]:
    """An empty batch of each shape that `pack` makes of rows of up to `longest` tokens."""
    limit = max(limit, _SHORTEST)
    full = min(_LINE, limit)
    for length in sorted({bucket(size, limit) for size in range(1, max(full, min(longest, limit)) + 1)}):
        # Two lines that are half empty would have been one.
        goes_with_others = shards > 1 or length == full or (on_accelerator() and 2 * length > full)
        most = max(tokens_per_batch() // max(length, full), 1) if goes_with_others else 1
        for doublings in range(most.bit_length()):
            zeros = np.zeros((shards * 2**doublings, length), np.int32)
            yield Packed(zeros, zeros, zeros - 1, zeros, zeros if has_types else None)


def pack_pairs(sources: Rows, targets: Rows, limit: int) -> Iterator[tuple[Batch, Batch]]:
    """One line of sources at a time, with the line of their targets. Lengths double, since each pair is a shape."""

    def line_of(rows: Rows, line: list[int]) -> Batch:
        return _batch(rows, [line], max(2 ** (int(rows.lengths[line].sum()) - 1).bit_length(), 32))

    for line in fill_lines(np.maximum(sources.lengths, targets.lengths), min(_LINE, limit)):
        yield line_of(sources, line), line_of(targets, line)


def _in_batches(rows: Rows, lines: list[list[int]], sizes: np.ndarray, limit: int, shards: int) -> Iterator[Batch]:
    """Lines of like length go together, and never a long one with one that may hold several rows."""

    def length_of(line: list[int]) -> int:
        return bucket(int(sizes[line].sum()), limit)

    for _, group in itertools.groupby(sorted(lines, key=length_of, reverse=True), lambda line: length_of(line) > _LINE):
        waiting = list(group)
        while waiting:
            length = length_of(waiting[0])
            most = max(tokens_per_batch() // max(length, min(_LINE, limit)), 1)
            count = shards * 2 ** (min(-(-len(waiting) // shards), most).bit_length() - 1)
            yield _batch(rows, waiting[:count], length, count)
            waiting = waiting[count:]


def fill_lines(sizes: np.ndarray, room: int) -> list[list[int]]:
    """Longest first, each row goes to the fullest line that can take it. A longer row gets its own."""
    lines: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free places, line), sorted
    order = np.argsort(-sizes, kind="stable")
    for row, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        at = bisect.bisect_left(gaps, (size, 0))
        if at < len(gaps):
            free, line = gaps.pop(at)
        else:
            free, line = room, len(lines)
            lines.append([])
        lines[line].append(row)
        bisect.insort(gaps, (free - size, line))
    return lines


def _batch(rows: Rows, lines: list[list[int]], length: int, count: int = 1) -> Batch:
    members = np.concatenate(lines)
    lengths = rows.lengths[members]
    starts = np.concatenate(
        [index * length + np.cumsum(rows.lengths[line]) - rows.lengths[line] for index, line in enumerate(lines)]
    )
    within = ranks(lengths)
    source, target = np.repeat(rows.starts[members], lengths) + within, np.repeat(starts, lengths) + within

    def spread(values: np.ndarray, padding: int = 0) -> np.ndarray:
        placed = np.full(count * length, padding, np.int32)
        placed[target] = values
        return placed.reshape(count, length)

    packed = Packed(
        spread(rows.ids[source]),
        spread(rows.positions[source]),
        spread(np.repeat(np.arange(len(members)), lengths), -1),
        spread(within),
        None if rows.types is None else spread(rows.types[source]),
    )
    return Batch(packed, members, starts)
