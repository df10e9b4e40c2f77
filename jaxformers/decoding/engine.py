"""Continuous batching. A step is planned by the scheduler, run by the model runner, sampled, and added to the texts."""

import bisect
import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from jaxformers.batching.sharing import Cancelled, Turns
from jaxformers.decoding import multi_step
from jaxformers.decoding.beams import extend_beams
from jaxformers.decoding.drafts import Drafter, Speculation
from jaxformers.decoding.endings import append
from jaxformers.decoding.lookahead import Unsampled, looks_ahead
from jaxformers.decoding.model_runner import ModelRunner
from jaxformers.decoding.pool import Pool
from jaxformers.decoding.requests import Job, Request, Sequence
from jaxformers.decoding.sampler import Choice, Draw
from jaxformers.decoding.scheduler import Chunk, Plan, Scheduler
from jaxformers.decoding.time_rules import TimeTokens
from jaxformers.errors import InputError
from jaxformers.kernels.pages import PAGE_TOKENS
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.programs.program import Preparation
from jaxformers.programs.signatures import FlatModel

T = TypeVar("T")
Task = Generator[Job, None, T]
"""Work of several jobs, of which each depends on the last one's results."""

# A stream gets the tokens of as many steps at once as last this long, for each caller.
_CALL_SECONDS = 0.02


class Engine:
    """Any thread may run a job. Only the one whose turn it is touches the rest."""

    def __init__(
        self,
        model: Model,
        flat: FlatModel,
        budget: int | None = None,
        drafters: Iterable[Drafter] = (),
        time_tokens: TimeTokens | None = None,
    ) -> None:
        """`budget` is the cache's, in bytes."""
        self.speculation = Speculation(list(drafters))
        self._model, self._pool = model, Pool(model, budget)
        self._runner = ModelRunner(model, flat, self._pool, time_tokens)
        self._turns = Turns()
        self._arrivals: collections.deque[Job] = collections.deque()
        self._jobs: dict[Job, int] = {}
        """Each with how many of its requests are unfinished."""
        self._steps, self._step_seconds, self._jobs_ended = 0, _CALL_SECONDS, False
        self._schedulers: list[Scheduler] = []
        self._unsampled: Unsampled | None = None
        self._stepping_thread: int | None = None
        self._reset()

    @property
    def kept_tokens(self) -> int:
        """So many fit in the pages that outlast their jobs."""
        return (min(self._schedulers[0].tables.allocator.most_kept, self._pool.limits.pages) // 2) * PAGE_TOKENS

    def run(self, job: Job) -> None:
        with self.running(job) as wait:
            wait(lambda: False)

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[Callable[[Callable[[], bool]], None]]:
        """Gives `wait(has_news)`, which takes steps until that holds or the job is over. To leave is to cancel."""

        def wait(has_news: Callable[[], bool]) -> None:
            self._turns.take(self._take_turn, until=lambda: job.is_over or has_news())
            if job.error is not None:
                raise job.error

        if self._stepping_thread == threading.get_ident():  # It would wait for itself.
            raise InputError("A logits_processor cannot generate with the Generator that runs it. Make a second one.")
        self._fit_to_budget(job)
        try:
            self._arrivals.append(job)
            yield wait
        finally:
            if not job.is_over:
                job.error = Cancelled()
                self._turns.take_if_idle(self._tidy)

    def drive(self, tasks: Iterable[Task[T]], at_once: int) -> list[T]:
        """The tasks' results. Each goes on when the job that it yielded is over, and several share their steps."""
        waiting, results = enumerate(tasks), dict[int, T]()
        running: dict[Job, tuple[int, Task[T]]] = {}

        def advance(number: int, task: Task[T]) -> None:
            try:
                job = next(task)
            except StopIteration as end:
                results[number] = end.value
            else:
                running[job] = (number, task)
                self._fit_to_budget(job)
                self._arrivals.append(job)

        try:
            while True:
                while len(running) < at_once and (following := next(waiting, None)):
                    advance(*following)
                if not running:
                    return [results[number] for number in sorted(results)]
                self._turns.take(self._take_turn, until=lambda: any(job.is_over for job in running))
                for job in [job for job in running if job.is_over]:
                    if job.error is not None:
                        raise job.error
                    advance(*running.pop(job))
        finally:
            for job, (_, task) in running.items():
                job.error = Cancelled()
                task.close()
            self._turns.take_if_idle(self._tidy)

    def _fit_to_budget(self, job: Job) -> None:
        """An open-ended text ends where the budget does. Any other request that could never fit is refused."""
        tables, pool = self._schedulers[0].tables, self._pool
        if pool.slots and (beams := job.options.num_beams) > pool.slots // 2:
            raise InputError(
                f"num_beams={beams} needs {_size(2 * beams * pool.slot_bytes)} for this model's states, but the "
                f"cache has {_size(pool.slots * pool.slot_bytes)}. "
                f"Use at most {pool.slots // 2} beams, or a larger cache_mb."
            )
        for request in job.requests:
            if request.results is not None or tables.peak_pages(request, request.limit) <= pool.count:
                continue
            if request.is_open_ended:
                lengths = range(len(request.prompt) + 1, request.limit + 1)
                fitting = bisect.bisect(lengths, pool.count, key=lambda length: tables.peak_pages(request, length))
                request.limit = lengths[max(fitting - 1, 0)]
            if (needed := tables.peak_pages(request, request.limit)) > pool.count:
                raise _refusal(request, needed * pool.page_bytes, pool.count * pool.page_bytes)

    def preparations(self, longest_source: int) -> Iterator[Preparation]:
        """They compute nothing, so they may run beside other callers."""
        return self._runner.preparations(longest_source)

    def _take_turn(self) -> None:
        self._tidy()
        if not self._jobs:
            return
        suspects = jobs = self._next_jobs()
        self._is_consistent = False  # Until the step ends, which an error or Ctrl-C may prevent.
        try:
            self._stepping_thread = threading.get_ident()
            earlier, self._unsampled = self._unsampled, None
            if earlier is not None:
                earlier.await_tokens()
            plans = [scheduler.plan(jobs) for scheduler in self._schedulers]
            planned = {chunk.request.job for plan in plans for chunk in plan.chunks}
            suspects = planned.union(self._jobs.keys() & earlier.jobs if earlier else ()) or jobs
            plans = self._with_drafts(plans) if earlier is None else plans
            with own_mesh(self._model):
                self._run(plans, earlier)
            self._is_consistent = True
        except Exception as error:
            # An error is a job's own only if no other was running. Otherwise they run apart, to tell whose it is.
            for job in suspects:
                job.runs_alone = True
                if len(suspects) == 1:
                    job.error = error
        finally:
            self._stepping_thread = None
        before = len(self._jobs) + len(self._arrivals)
        self._tidy()
        self._jobs_ended = len(self._jobs) < before

    def _next_jobs(self) -> set[Job]:
        """Those that need steps of their own take turns with all the others."""
        groups = [{job} for job in self._jobs if job.runs_alone or job.editor is not None]
        if together := set(self._jobs).difference(*groups):
            groups.append(together)
        self._steps += 1
        return groups[self._steps % len(groups)]

    def _with_drafts(self, plans: list[Plan]) -> list[Plan]:
        every = iter(self.speculation.with_drafts([chunk for plan in plans for chunk in plan.chunks]))
        drafted = [plan._replace(chunks=[next(every) for _ in plan.chunks]) for plan in plans]
        return [
            new if new != old and scheduler.reserve(new.chunks) else old
            for scheduler, old, new in zip(self._schedulers, plans, drafted, strict=True)
        ]

    def _run(self, plans: list[Plan], earlier: Unsampled | None) -> None:
        """`earlier` is sampled first on the device, but the host waits for that only once the next step is queued."""
        model, runner, chunks = self._model, self._runner, [chunk for plan in plans for chunk in plan.chunks]
        draw = None if earlier is None else self._draw(earlier)
        if not chunks:
            return self._settle(draw)
        editor, has_drafts, loop = chunks[0].request.job.editor, any(chunk.draft for chunk in chunks), None
        ahead = bool(runner.drawn_room) and not has_drafts and looks_ahead(chunks, not model.mesh)
        if not (model.mesh or ahead or has_drafts):
            steps = min(self._most_steps(), self.speculation.steps_until_next_try(chunks))
            loop = multi_step.loop_for(chunks, steps, model)
        if loop is not None and self._schedulers[0].reserve(chunks, int(loop.steps) - 1):
            self._settle(draw)
            start = time.perf_counter()
            record = runner.run_steps(plans[0], editor, loop)
            self._step_seconds = (time.perf_counter() - start) / record.steps
            self._replay(chunks, record)
            return self._report(chunks)
        step = Unsampled(*runner.run_step(plans, editor, None if draw is None else draw.tokens), chunks)
        self._settle(draw)
        if ahead:
            self._unsampled = step
        else:
            self._settle(self._draw(step))

    def _draw(self, step: Unsampled) -> Draw:
        return Draw(self._model, step.logits, step.owners(), self._runner.drawn_room)

    def _settle(self, draw: Draw | None) -> None:
        choices = [] if draw is None else draw.choices()
        by_chunk: dict[Chunk, list[Choice]] = {}
        for (chunk, _), choice in choices:
            by_chunk.setdefault(chunk, []).append(choice)
        for chunk, own in by_chunk.items():
            chunk.sequence.awaited = None
            if chunk.draft:
                self._accept(chunk, own)
                continue
            for choice in own:
                self._add(chunk.request, chunk.sequence, choice)
        self._report(list(by_chunk))

    def _accept(self, chunk: Chunk, choices: list[Choice]) -> None:
        """Up to the first token that was not guessed. Later steps write over the keys of the rejected ones."""
        request, sequence, accepted = chunk.request, chunk.sequence, 0
        for choice, guess in zip(choices, (*chunk.draft, None), strict=True):
            sequence.computed = len(sequence.tokens)
            append(request, sequence, choice)
            if request.results is not None or choice.ids[0] != guess:
                break
            accepted += 1
        if (states := self._schedulers[request.shard].tables.states) is not None:
            states.roll_back(sequence)
        self.speculation.learn(chunk, accepted)

    def _report(self, sampled: list[Chunk]) -> None:
        for request in dict.fromkeys(chunk.request for chunk in sampled):
            job = request.job
            if request.results is not None:
                self._schedulers[request.shard].finish(request)
                request.sequences, request.guide = [], None
                self._jobs[job] -= 1
            try:
                job.on_progress(request)
            except Exception as error:
                job.error = error

    def _most_steps(self) -> int:
        """In one call. Between calls, streams get their tokens, others may join, and Ctrl-C is noticed."""
        if len(self._jobs) == 1 and not next(iter(self._jobs)).streams:
            return multi_step.MOST_STEPS
        if self._jobs_ended:  # Their callers often have a next request, which should not wait.
            return 1
        return min(math.ceil(_CALL_SECONDS * len(self._jobs) / self._step_seconds), multi_step.MOST_STEPS // 2)

    def _add(self, request: Request, sequence: Sequence, choice: Choice) -> None:
        if request.job.options.num_beams == 1:
            return append(request, sequence, choice)
        sequence.candidates = choice
        if all(beam.candidates is not None for beam in request.sequences):
            extend_beams(request, self._schedulers[request.shard].tables)

    def _replay(self, chunks: list[Chunk], record: Any) -> None:
        """Add the tokens of several steps. What follows the end of a text, as after a stop string, is dropped."""
        requests, vocab = dict.fromkeys(chunk.request for chunk in chunks), self._model.config.vocab_size
        tables, has_beams = self._schedulers[0].tables, chunks[0].request.job.options.num_beams > 1
        # The loop gave the last page of a beam that ended to another beam, so that page must not be freed here.
        last_pages = [chunk.sequence.pages[-1] for chunk in chunks if has_beams]
        tables.allocator.share(last_pages)
        for turn, chosen in enumerate(record.chosen[: record.steps, :, :, :vocab]):
            rows = [(request, sequence) for request in requests for sequence in request.sequences]
            if has_beams and turn == record.steps - 1:
                tables.adopt([beam for _, beam in rows], record.table.tolist())
            for (request, sequence), ids, values in zip(rows, chosen[:, :2].astype(int), chosen[:, 2:], strict=False):
                if request.results is None:
                    sequence.computed = len(sequence.tokens)
                    self._add(request, sequence, Choice.of(request.job.options, ids, values))
        tables.allocator.release(last_pages)

    def _tidy(self) -> None:
        """Take in new jobs, let go of those that have ended, and start afresh after a step that did not."""
        if not self._is_consistent:
            self._reset()
        self._is_consistent = False
        while self._arrivals:
            if self._arrivals[0] not in self._jobs:  # Ctrl-C may have come before it left the queue.
                self._enqueue(self._arrivals[0])
            self._arrivals.popleft()
        for job, unfinished in list(self._jobs.items()):
            if unfinished and job.is_cancelled():
                job.error = Cancelled()
            if job.error is not None or not unfinished:
                for scheduler in self._schedulers:
                    scheduler.remove(job)
                job.is_over = True
                del self._jobs[job]
        every = [scheduler.tables for scheduler in self._schedulers]
        allocators = [one.allocator for tables in every for one in (tables, tables.states) if one is not None]
        if not self._jobs:
            self._unsampled = None
        if not self._jobs and any(allocator.touched > allocator.most_kept for allocator in allocators):
            self._reset()  # Only so does the memory of a burst go back to the system.
        self._is_consistent = True

    def _reset(self) -> None:
        """The pages are gone, as in a preemption of all."""
        self._runner.drop_memory()
        self._unsampled = None
        self._schedulers = [self._pool.new_scheduler() for _ in range(self._pool.shards)]
        for job in list(self._jobs):
            self._enqueue(job)
        self._is_consistent = True

    def _enqueue(self, job: Job) -> None:
        """Longest first, so that the end of a long list is not one long text."""
        unfinished = [request for request in job.requests if request.results is None]
        self._jobs[job] = len(unfinished)
        for request in sorted(unfinished, key=lambda request: -len(request.source or request.prompt)):
            for sequence in request.sequences:
                sequence.awaited = None
            # Under a mesh, each shard of "data" has a scheduler. A step's edits see the rows of one.
            loads = [scheduler.load for scheduler in self._schedulers]
            request.shard = loads.index(min(loads)) if job.editor is None else 0
            self._schedulers[request.shard].add(request)


def _refusal(request: Request, needed: int, budget: int) -> InputError:
    beams, length = request.job.options.num_beams, len(request.source or request.prompt)
    cost = f"needs {_size(needed)} of cache, but the limit is {_size(budget)}"
    if beams == 1:
        return InputError(
            f"A prompt of {length} tokens and a text of up to {request.limit} {cost}. "
            "Use a shorter prompt or max_new_tokens, or a larger cache_mb."
        )
    return InputError(
        f"num_beams={beams} on a prompt of {length} tokens {cost}. "
        f"Use at most {max(budget * beams // needed, 1)} beams, or a shorter prompt and max_new_tokens."
    )


def _size(count: int) -> str:
    return f"{count / 1e9:.2g} GB" if 1e9 <= count < 1e11 else f"{round(count / 1e6, 2):,g} MB"
