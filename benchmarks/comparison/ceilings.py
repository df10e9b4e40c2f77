"""The most that this machine can multiply and read in a second, on every core, measured with no engine's code."""

import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.compiling import library
from benchmarks.engines import THREADS, is_capped

STEPS = 5_000_000
MEMORY_BYTES = 2**30  # far more than a processor's caches hold
TRIES = 4


def measure(*flags: str) -> dict[str, float]:
    """Operations a second by precision, and bytes a second under "memory". Raises OSError without a C compiler.

    `flags` name an instruction set, in place of the widest.
    """
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    target = flags or ["-march=haswell" if is_capped() else native]
    loops = library(Path(__file__).with_suffix(".c"), *target, "-ffp-contract=fast")
    loops.memory.restype = ctypes.c_int64
    rates = {}
    for dtype in ("float32", "int8"):
        if loop := getattr(loops, dtype, None):
            loop.restype = ctypes.c_int64
            rates[dtype] = _best([partial(loop, ctypes.c_int64(STEPS))] * THREADS)

    data = np.ones(MEMORY_BYTES + 64, np.uint8)
    start, part = data.ctypes.data + -data.ctypes.data % 64, MEMORY_BYTES // THREADS // 64 * 64

    def read(index: int, streams: int) -> int:
        # An odd length keeps the streams from falling into the same cache sets.
        length = (part // streams // 64 - 1 | 1) * 64 * streams
        return loops.memory(ctypes.c_void_p(start + index * part), ctypes.c_int64(length), ctypes.c_int64(streams))

    rates["memory"] = max(_best([partial(read, i, streams) for i in range(THREADS)]) for streams in (1, 2, 4, 8))
    return rates


def _best(jobs: list[Callable[[], int]]) -> float:
    """The highest rate of the jobs run side by side, which they are because ctypes releases the GIL."""
    rates = []
    with ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(TRIES):
            start = perf_counter()
            rates.append(sum(pool.map(lambda job: job(), jobs)) / (perf_counter() - start))
    return max(rates)
