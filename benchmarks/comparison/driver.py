"""Runs one model's workloads: load every engine, check its answers, then time them all in turns."""

import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cache import cached
from benchmarks.comparison.checks import Comparison, Verdict
from benchmarks.comparison.worker import Worker, WorkerError
from benchmarks.comparison.workloads import Workload
from benchmarks.corpus import Corpus, checkpoint
from benchmarks.engines import ENGINES, OURS, REFERENCE

LONG_CALL = 3.0  # seconds, beside which a peer's warming up is small


@dataclass(frozen=True)
class Run:
    peers: str
    engines: list[str]
    dtypes: list[str]
    rounds: int | None
    corpus: Corpus


@dataclass
class Result:
    """All that one worker measured. Times are in seconds, and dictionaries go by workload."""

    model: str
    engine: str
    dtype: str
    versions: dict[str, str] = field(default_factory=dict)
    instructions: str = ""
    load: float | None = None
    file_bytes: int | None = None
    peak_bytes: int | None = None
    first_calls: dict[str, float] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """Record a failure and go on, so that one engine cannot cost the figures of the rest."""
        try:
            yield
        except WorkerError as error:
            self.failures.append(f"{step}: {error}")
            self.times.pop(step, None)


def measure(workloads: list[Workload], run: Run) -> list[Result]:
    """Measure workloads that share a model and a task."""
    model, task = workloads[0].model, workloads[0].task
    inputs = {workload.name: workload.inputs(run.corpus) for workload in workloads}
    results = [
        Result(model, engine, dtype)
        for dtype in run.dtypes
        for engine in run.engines
        if dtype in ENGINES[engine].dtypes and task in ENGINES[engine].tasks
        if any(engine in workload.engines for workload in workloads)
        if dtype != "int4" or task == "Generator"
    ]
    if not results:
        return []
    with ExitStack() as stack:
        loaded: list[tuple[Result, Worker]] = []
        for result in results:
            _progress(f"{model}: loading {result.engine} {result.dtype}")
            python = sys.executable if result.engine == OURS else run.peers
            worker = stack.enter_context(closing(Worker(python)))
            with result.surviving("loading"):
                reply = worker.ask("load", result.engine, task, checkpoint(model), result.dtype)
                result.load, result.versions, result.instructions, result.file_bytes = reply
                loaded.append((result, worker))

        reference = stack.enter_context(closing(Reference(run.peers)))
        for workload in workloads:
            _progress(f"{workload.name}: checking")
            _check(workload, inputs[workload.name], loaded, reference, run)
        _take_turns(workloads, loaded, run)
        for result, worker in loaded:
            with result.surviving("peak memory"):
                result.peak_bytes = worker.ask("peak_memory")
    return results


class Reference:
    """PyTorch's float32 answers when it is not in the run: cached, so that one engine alone stays quick."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._worker: Worker | None = None

    def answer(self, workload: Workload, inputs: dict[str, Any]) -> Any:
        folder = checkpoint(workload.model)

        def write(path: Path) -> None:
            if self._worker is None:
                self._worker = Worker(self._python)
                self._worker.ask("load", REFERENCE, workload.task, folder, "float32")
            path.write_bytes(pickle.dumps(self._worker.ask("first_call", "", workload.method, inputs)[1]))

        key = hashlib.sha256(repr((folder.name, workload.method, inputs)).encode()).hexdigest()
        try:
            return pickle.loads(cached(f"answers/{key}.pickle", write).read_bytes())
        except WorkerError as error:
            raise ValueError(f"no reference answer from {self._python} ({error}): check --peers") from None

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _check(
    workload: Workload,
    inputs: dict[str, Any],
    loaded: list[tuple[Result, Worker]],
    reference: Reference,
    run: Run,
) -> None:
    """Make each engine's first call and judge it. Only an engine that passes is timed."""
    name, answers, wanted = workload.name, [], None
    for result, worker in loaded:
        if _runs(result.engine, workload, inputs):
            with result.surviving(name):
                result.first_calls[name], answer = worker.ask("first_call", name, workload.method, inputs)
                answers.append((result, answer))
                if (result.engine, result.dtype) == (REFERENCE, "float32"):
                    wanted = answer
    if answers and wanted is None:
        wanted = reference.answer(workload, inputs)
    for result, answer in answers:
        exact = result.dtype == "float32" and ENGINES[result.engine].exact
        comparison = Comparison(answer, wanted, exact, workload.model, run.corpus)
        verdict = result.verdicts[name] = workload.check(comparison)
        if not verdict.passed:
            result.failures.append(f"{name}: wrong answer ({verdict.note})")
        elif workload.rounds:
            result.times[name] = []


def _runs(engine: str, workload: Workload, inputs: dict[str, Any]) -> bool:
    if engine not in workload.engines:
        return False
    return (engine == OURS or not workload.share_of) and (ENGINES[engine].beams or "beams" not in inputs)


def _take_turns(workloads: list[Workload], loaded: list[tuple[Result, Worker]], run: Run) -> None:
    """One turn for each engine and workload in each round, so that the machine's drift hits all alike."""
    rounds = {workload.name: run.rounds or workload.rounds for workload in workloads if workload.rounds}
    contenders: dict[str, list[tuple[Result, Worker]]] = {name: [] for name in rounds}
    for name in rounds:
        passed = [(result, worker) for result, worker in loaded if name in result.times]
        for result, worker in passed:
            if _far_behind(result, [other for other, _ in passed], name):
                result.times[name].append(result.first_calls[name])
            else:
                contenders[name].append((result, worker))
    for index in range(max(rounds.values(), default=0)):
        _progress(f"{workloads[0].model}: round {index + 1}")
        for name in (name for name in rounds if index < rounds[name]):
            players = [(result, worker) for result, worker in contenders[name] if name in result.times]
            for seat in range(len(players)):
                result, worker = players[(seat + index) % len(players)]
                with result.surviving(name):
                    result.times[name].append(worker.ask("turn", name))


def _far_behind(result: Result, others: list[Result], name: str) -> bool:
    """Whether a peer's first call may stand as its time: more turns would be long, and could change no ratio."""
    if result.engine == OURS or (result.engine, result.dtype) == (REFERENCE, "float32"):
        return False
    fastest = min(r.first_calls[name] for r in others if r.dtype == result.dtype and r.engine != OURS)
    return result.first_calls[name] > max(LONG_CALL, 2 * fastest)


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
