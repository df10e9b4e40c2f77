"""Mixed calls from ten threads on shared runners, checking every result and watching memory. Linux with glibc only.

Each result must be within docs/parity.md's limits of PyTorch's, and of that of the same call made
alone, since calls share batches. Exits with 1 on a wrong result or on growth in memory.
"""

import argparse
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.soak.calls import Call, Runners, make_calls
from benchmarks.soak.reference import TOLERANCES, difference, torch_answers

THREADS = 10
PARTS = 10
_SETTLING_SECONDS = 20
_STUCK_SECONDS = 300
# Resident memory swings with the calls in flight and what the allocator keeps. The heap at rest hardly moves.
_RESIDENT_GROWTH = 0.05
_HEAP_GROWTH_MB = 16


@dataclass(frozen=True)
class Job:
    call: Call
    dtype: str
    runners: Runners
    in_torch: list[Any] | None
    alone: list[Any]

    def fault(self) -> str | None:
        """Make the call, and say what is wrong with its result."""
        try:
            found = self.runners.answer(self.call)
            problem = difference(self.call, self.dtype, found, self.in_torch)
            is_refusal = self.call.kind == "bad input"
            if not problem and (
                found != self.alone if is_refusal else difference(self.call, self.dtype, found, self.alone)
            ):
                problem = "another result than alone"
        except Exception as error:
            problem = repr(error)
        return problem and f"{self.call.kind} in {self.dtype}: {problem}"


@dataclass(frozen=True)
class Part:
    """A stretch of the run. Memory is in MB."""

    calls: Counter[tuple[str, str]]
    faults: Counter[str]
    resident: float
    peak: float
    heap: float


def prepare(dtypes: list[str]) -> list[Job]:
    """Make every call once, alone, which also compiles every shape."""
    calls = make_calls()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # PyTorch stays out of this process.
        answers = apart.submit(torch_answers, calls).result()
    jobs = []
    for dtype in dtypes:
        print(f"Warming up {dtype}", file=sys.stderr)
        runners = Runners(dtype)
        jobs += [Job(c, dtype, runners, answer, runners.answer(c)) for c, answer in zip(calls, answers, strict=True)]
    return jobs


def run_part(jobs: list[Job], threads: ThreadPoolExecutor, seconds: int, seed: int) -> Part:
    """Time is counted in ticks, so that it stands still while the process is suspended."""
    stop = threading.Event()

    def work(rng: random.Random) -> tuple[Counter, Counter]:
        calls, faults = Counter(), Counter()
        while not stop.is_set():
            job = rng.choice(jobs)
            calls[job.call.kind, job.dtype] += 1
            if fault := job.fault():
                faults[fault] += 1
        return calls, faults

    running = [threads.submit(work, random.Random(seed * THREADS + thread)) for thread in range(THREADS)]
    samples = []
    try:
        for _ in range(seconds):
            time.sleep(1)
            samples.append(resident_mb())
    finally:
        stop.set()
    if all(wait(running, timeout=1).not_done for _ in range(_STUCK_SECONDS)):
        print(f"A call has not returned in {_STUCK_SECONDS} s.", flush=True)
        faulthandler.dump_traceback()
        os._exit(1)
    calls, faults = (sum(counts, Counter()) for counts in zip(*(one.result() for one in running), strict=True))
    gc.collect()
    return Part(calls, faults, statistics.median(samples), max(samples), heap_mb())


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def heap_mb() -> float:
    """What malloc has given out and not got back. Unlike resident memory, it shows even a small leak."""

    class Info(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().sizes
    return (mapped + in_arenas) / 1e6


def growth(parts: list[Part]) -> list[str]:
    """Print how the last three parts compare with the first three, and return the measures that grew too much."""
    grown = []
    for name in ("resident", "heap"):
        early, late = (statistics.median(getattr(part, name) for part in some) for some in (parts[:3], parts[-3:]))
        limit = early * _RESIDENT_GROWTH if name == "resident" else _HEAP_GROWTH_MB
        print(f"{name.capitalize()} memory, first three tenths to last: {late - early:+.1f} MB (limit {limit:.0f}).")
        if late - early > limit:
            grown.append(f"{name} memory grew")
    return grown


def soak(jobs: list[Job], minutes: float) -> int:
    parts = []
    with ThreadPoolExecutor(THREADS) as threads:
        # Each thread's first calls set up its own share of the allocator. Their results count, their memory does not.
        settling = run_part(jobs, threads, _SETTLING_SECONDS, seed=0)
        print("| Tenth | Calls | Wrong | Resident MB, median | Resident MB, peak | Heap MB, at rest |")
        print("|---|---|---|---|---|---|")
        for number in range(1, PARTS + 1):
            parts.append(part := run_part(jobs, threads, max(round(minutes * 60 / PARTS), 1), seed=number))
            counts = f"{number} | {part.calls.total()} | {part.faults.total()}"
            print(f"| {counts} | {part.resident:.0f} | {part.peak:.0f} | {part.heap:.1f} |", flush=True)
    calls = sum((part.calls for part in parts), Counter())
    print(f"\n{calls.total()} calls in {minutes:g} minutes from {THREADS} threads.")
    for place in (0, 1):
        totals = Counter(key[place] for key in calls.elements())
        print(", ".join(f"{name} {count}" for name, count in sorted(totals.items())) + ".")
    faults = sum((part.faults for part in parts), settling.faults)
    failures = [f"{fault} ({count} times)" for fault, count in faults.most_common(20)] + growth(parts)
    print("\n".join(f"FAILED: {failure}" for failure in failures) or "No wrong result and no growth in memory.")
    return int(bool(failures))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="running time after the warm-up (default: 60)")
    parser.add_argument("--dtypes", nargs="+", choices=list(TOLERANCES), default=list(TOLERANCES))
    args = parser.parse_args()
    if not 0 < args.minutes < float("inf"):
        parser.error(f"--minutes must be above 0, not {args.minutes}")
    return soak(prepare(args.dtypes), args.minutes)


if __name__ == "__main__":
    sys.exit(main())
