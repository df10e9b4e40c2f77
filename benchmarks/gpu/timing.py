"""Timing rivals side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def milliseconds(rivals: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's median time, taking turns so that drift falls on all alike. A call must wait for its result."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + rounds):
        for name, run in rivals.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    # The first round compiles.
    return {name: 1000 * statistics.median(taken[1:]) for name, taken in times.items()}


def table(header: list[str], rows: list[list[Any]]) -> str:
    def line(cells: list[Any]) -> str:
        return "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
