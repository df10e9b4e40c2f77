"""This checkout against another, in turns: `python -m benchmarks.measures.regression OTHER_CHECKOUT`.

The other one needs its native kernels built. The run fails if a workload is over 5% slower here, or if a float32
answer differs by over 1e-5.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.comparison.worker import Worker
from benchmarks.comparison.workloads import Workload, select
from benchmarks.corpus import Corpus, checkpoint
from benchmarks.engines import OURS

SLOWEST, TOLERANCE = 1.05, 1e-5


def largest_difference(ours: Any, theirs: Any) -> float:
    """Infinite for texts that differ, or rows of different lengths."""
    if isinstance(ours, str) or list(map(np.shape, ours)) != list(map(np.shape, theirs)):
        return 0 if ours == theirs else math.inf
    return max(float(np.abs(np.subtract(a, b)).max()) for a, b in zip(ours, theirs, strict=True))


def compare(workloads: list[Workload], dtype: str, arguments: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """A row of the table for each of some workloads that share a model, and whether it passes."""
    corpus = Corpus(arguments.corpus)
    with closing(Worker(sys.executable)) as here, closing(Worker(sys.executable)) as there:
        there.ask("import_from", arguments.other.resolve())
        for worker in (here, there):
            worker.ask("load", OURS, workloads[0].task, checkpoint(workloads[0].model), dtype)
        for workload in workloads:
            name, inputs = workload.name, workload.inputs(corpus)
            answers = [worker.ask("first_call", name, workload.method, inputs)[1] for worker in (here, there)]
            difference = largest_difference(*answers)
            if workload.method == "generate":  # Equal tokens say little about the numbers behind them.
                rows = {"rows": [[*prompt, *new] for prompt, new in zip(inputs["prompts"], answers[0], strict=True)]}
                scores = [worker.ask("first_call", "", "score", rows)[1] for worker in (here, there)]
                difference = max(difference, largest_difference(*scores))

            times: dict[Worker, list[float]] = {here: [], there: []}
            while len(times[here]) < 4 or (sum(times[here]) < arguments.seconds and len(times[here]) < 20):
                for worker in (here, there, there, here):  # So that a drift of the machine hits both alike.
                    times[worker].append(worker.ask("turn", name))
            ratio = statistics.median(a / b for a, b in zip(times[here], times[there], strict=True))
            now, before = (1000 * statistics.median(times[worker]) for worker in (here, there))
            passes = ratio <= SLOWEST and (dtype != "float32" or difference <= TOLERANCE)
            yield f"| {name} | {dtype} | {before:.1f} | {now:.1f} | {ratio:.3f} | {difference:.1e} |", passes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.regression", description=__doc__)
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("--corpus", type=Path, metavar="FILE", help="plain text (default: Python's language reference)")
    parser.add_argument("--only", nargs="+", default=["table"], metavar="PATTERN", help="workloads (default: table)")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int8"])
    parser.add_argument("--seconds", type=float, default=8, help="time each workload for this long, in 4 to 20 turns")
    arguments = parser.parse_args()
    if not (arguments.other / "jaxformers" / "kernels" / "cpu" / "libjaxformers.so").exists():
        parser.error(f"{arguments.other} is no checkout with its kernels built: run `make .venv/installed` there")

    print(
        "| Work | Type | There, ms | Here, ms | Median ratio of times | Largest difference |",
        "|---" * 6 + "|",
        sep="\n",
    )
    passed = True
    for _, group in groupby(select(arguments.only, has_sts=False), key=lambda workload: workload.model):
        workloads = list(group)
        for dtype in arguments.dtypes:
            for row, passes in compare(workloads, dtype, arguments):
                print(row if passes else f"{row} fails", flush=True)
                passed &= passes
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
