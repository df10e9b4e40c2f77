"""Trying one back end against XLA. Run as a program, it prints its verdict as JSON."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxformers.tuning.cases import CASES, Case

# One call runs on several copies of its operands. Starting it takes longer than most kernels, and one copy of a
# matrix would stay in the card's cache.
_COPIES, _ROUNDS = 8, 20


class Verdict(NamedTuple):
    gain: float = 0.0
    """XLA's time over this back end's: the geometric mean of the timed cases."""
    fault: str | None = None


def trial(cases: Iterable[Case], back_end: str) -> Verdict:
    gains = []
    for case in cases:
        rival = case.cudnn if back_end == "cudnn" else functools.partial(case.run, implementation=back_end)
        if rival is None:
            continue
        copies = [jax.tree.map(jnp.array, case.operands) for _ in range(_COPIES if case.is_timed else 1)]
        theirs, ours = (_on_each(run, copies) for run in (functools.partial(case.run, implementation="xla"), rival))
        for expected, found in zip(theirs(), ours(), strict=True):  # A race may spoil only some.
            if not _agree(np.asarray(expected, np.float32), np.asarray(found, np.float32), case.tolerance):
                return Verdict(fault=f"its result of shape {expected.shape} differs from XLA's")
        if case.is_timed:
            gains.append(_gain(theirs, ours))
    return Verdict(statistics.geometric_mean(gains)) if gains else Verdict()


def _on_each(run: Callable[..., Any], copies: list[tuple]) -> Callable[[], list[Any]]:
    program = jax.jit(lambda copies: [run(*operands) for operands in copies])
    return lambda: jax.block_until_ready(program(copies))


def _agree(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    """A NaN on either side is a difference."""
    bound = tolerance * np.abs(expected).max(-1, keepdims=True)
    return found.shape == expected.shape and bool((np.abs(found - expected) <= bound).all())


def _gain(theirs: Callable[[], object], ours: Callable[[], object]) -> float:
    """They take turns, so that drift falls on both alike."""
    return statistics.median(_seconds(theirs) / _seconds(ours) for _ in range(_ROUNDS))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(kernel: str, back_end: str) -> None:
    print(json.dumps(trial(CASES[kernel](), back_end)))


if __name__ == "__main__":
    main(*sys.argv[1:])
