"""Running a compiled program over packed rows, with the device never waiting for the host."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxformers.batching.packing import Batch, Packed, pack
from jaxformers.batching.rows import Rows
from jaxformers.kernels.device import on_accelerator

T = TypeVar("T")
U = TypeVar("U")


def run_rows(
    program: Callable[[Packed], Any],
    rows: Rows,
    limit: int,
    *,
    per_token: bool,
    shards: int = 1,
    advance: Callable[[int], object] | None = None,
) -> list[np.ndarray]:
    """Each row's part of what `program` returns: [rows, ...], or [lines, length, ...] if `per_token`."""
    results: list[Any] = [None] * len(rows.lengths)

    def collect(batch: Batch, output: Any) -> None:
        output = np.asarray(output)
        if per_token:
            output = output.reshape(-1, *output.shape[2:])
        for index, (member, start) in enumerate(zip(batch.members, batch.starts, strict=True)):
            results[member] = (output[start : start + rows.lengths[member]] if per_token else output[index]).copy()
        if advance is not None:
            advance(len(batch.members))

    # JAX returns before it has computed, so each batch is packed and queued while the one before runs.
    running = None
    for batch in pack(rows, limit, shards=shards):
        started = (batch, program(batch.packed))
        if on_accelerator():
            jax.copy_to_host_async(started[1])
        if running:
            collect(*running)
        running = started
    if running:
        collect(*running)
    return results


def prefetch(prepare: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map(prepare, items)`, with the next one prepared on another thread while the caller uses this one."""
    remaining = iter(items)
    for first in itertools.islice(remaining, 1):
        ready = prepare(first)
        for item in remaining:
            with ThreadPoolExecutor(1) as worker:
                upcoming = worker.submit(prepare, item)
                yield ready
                ready = upcoming.result()
        yield ready


def chunks(items: Iterable[T], size: Callable[[T], int], budget: int, most: int) -> Iterator[list[T]]:
    """Consecutive lists of at most `most` items, each closed once their sizes reach `budget`."""
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size(item)
        if total >= budget or len(chunk) == most:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
