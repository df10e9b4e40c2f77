"""Continuous batching: requests join and leave one batch between its steps."""

import collections
import math
import time

from jaxformers.batching.running import FlatModel
from jaxformers.decoding.batch import Batch
from jaxformers.decoding.jobs import Job, Request
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import BUDGET_BYTES, SHORTEST, Prefix, Prefixes
from jaxformers.decoding.prompts import ChunkReader, chunk_sizes, read_whole
from jaxformers.decoding.shapes import Shape, Shapes
from jaxformers.decoding.stopping import Spellings
from jaxformers.kernels.device import on_accelerator
from jaxformers.models.forward import cache_bytes_per_token
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.models.weights import is_quantized

# A call of the loop costs a millisecond or two, so a stream takes as many steps at once as last this long.
_CALL_SECONDS = 0.02
# Each further caller has work to do between calls, so with up to this many callers a call lasts longer.
_MOST_CALLERS_COUNTED = 3
# A lone caller on a CPU gets this many. Between calls, the host drops finished lines and notices Ctrl-C.
_STEPS_PER_CALL = 16
# An accelerator would be idle meanwhile, so it gets room for this many at once. Each step reads all that room.
_ACCELERATOR_STEPS = 2048
# Moving a batch copies its cache, and others may soon join, so it stays too large for this many steps.
_STEPS_BEFORE_SHRINKING = 24
# Prefixes are taken up one prompt at a time. An accelerator reads more prompts than this sooner whole.
_MOST_ACCELERATOR_PREFIXES = 8


class Engine:
    """Any thread may `add` and `cancel`. One at a time may `step` or `tidy`."""

    def __init__(
        self,
        model: Model,
        flat: FlatModel,
        prefixes: Prefixes,
        *,
        beams: int = 1,
        budget: int | None = None,
    ) -> None:
        self.model, self.flat, self.shapes = model, flat, Shapes(model, beams, budget)
        self.usual = Options()
        """Every program has room for these options."""
        self.spellings: Spellings | None = None
        self._prefixes = prefixes
        self._arrivals: collections.deque[Job] = collections.deque()
        self._jobs: list[Job] = []
        self._joining: dict[Request, ChunkReader | None]
        """Those that have a line waiting for them while their prompts are read."""
        self._clear()

    def add(self, job: Job) -> None:
        for request in job.waiting:
            if request.is_open_ended:
                request.limit = self.shapes.longest_alone(request)
            self.shapes.check_fits(request)
        self.spellings = job.spellings or self.spellings
        self._arrivals.append(job)

    def cancel(self, job: Job) -> None:
        """Its lines are freed by the next `step` or `tidy`."""
        job.is_cancelled = True

    def step(self) -> None:
        """Let waiting requests in, read some of their prompts, and add some tokens to every running text."""
        try:
            self.tidy()
            with own_mesh(self.model):
                self._admit()
                if self._joining or self._batch.requests:
                    self._fit()
                    has_joined = self._read()
                    self._advance(has_joined)
        except Exception as error:
            self._recover(error)
        except BaseException:  # Ctrl-C belongs to the thread that got it. The other jobs go on.
            self._recover(None)
            raise

    def tidy(self) -> None:
        """Take in new jobs, and let go of those that have ended."""
        if not self._jobs:
            self._clear()  # For the usual options as they are now.
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        ended = {job for job in self._jobs if job.is_cancelled or job.error is not None}
        for line, request in list(self._batch.requests.items()):
            if request.job in ended:
                self._leave(line)
        self._joining = {request: reader for request, reader in self._joining.items() if request.job not in ended}
        running = self._running()
        for job in self._jobs:
            job.is_over = job in ended or not (job.waiting or running[job])
        self._jobs = [job for job in self._jobs if not job.is_over]
        if not self._jobs and self._batch.shape.lines:
            self._clear()

    def _clear(self) -> None:
        self._batch = Batch(self.model, self.flat, self.shapes.beams, self.usual)
        self._joining = {}
        self._timed_steps, self._steps_too_large = 1, 0

    def _recover(self, error: Exception | None) -> None:
        """The cache may be gone, so the running requests start again from what they last noted.

        An error is a job's own only if no other was running. Otherwise they run one at a time, to tell whose it is.
        """
        suspects = list(self._running()) or self._jobs
        for job in suspects if error is not None else ():
            job.runs_alone = True
            job.error = error if len(suspects) == 1 else None
        for job in self._jobs:
            job.requeue()
        self._clear()

    def _running(self) -> collections.Counter[Job]:
        return collections.Counter(request.job for request in [*self._batch.requests.values(), *self._joining])

    @property
    def _is_shared(self) -> bool:
        """Whether other callers are there, or are expected."""
        return len(self._jobs) > 1 or self.shapes.is_coarse

    @property
    def _has_one_waiter(self) -> bool:
        """Whether nobody wants anything before the end of the only job."""
        return not self._is_shared and not self._jobs[0].streams

    def _admit(self) -> None:
        """The job with the fewest running goes first. Nobody passes a request that waits for room."""
        running = self._running()
        jobs = [job for job in self._jobs if job.runs_alone][:1] or self._jobs
        while running.total() < self.shapes.most_requests and (waiting := [job for job in jobs if job.waiting]):
            job = min(waiting, key=running.__getitem__)
            # Beams and edited texts could not go on from a prompt, so room is kept for all that they may need.
            keeps_lines = self.shapes.beams > 1 or job.editor is not None
            shape = self._shape_with(job.waiting[0], ahead=math.inf if keeps_lines else None)
            if running.total() and not self.shapes.fits(shape):
                return
            self._joining[job.waiting.popleft()] = None
            running[job] += 1

    def _shape_with(self, *more: Request, ahead: float | None = None) -> Shape:
        """The least that holds the requests, once each has `ahead` further tokens."""
        if ahead is None:
            ahead = _ACCELERATOR_STEPS if self._has_one_waiter and on_accelerator() else 1
        lengths = {request: self._batch.length(line) for line, request in self._batch.requests.items()}
        lengths |= {request: len(request.text) for request in (*self._joining, *more)}
        longest = max(_reach(request, length, ahead) for request, length in lengths.items())
        return self.shapes.holding(len(lengths), int(longest), max(len(request.source) for request in lengths))

    def _fit(self) -> None:
        while not self.shapes.fits(needed := self._shape_with()) and self._running().total() > 1:
            self._send_one_back()
        current = self._batch.shape
        needed = needed._replace(lines=max(needed.lines, min(self.shapes.fewest_lines, current.lines)))
        roomy = Shape._make(map(max, needed, current))
        if self._has_one_waiter and not self._jobs[0].waiting:
            wanted = roomy._replace(lines=needed.lines)
        else:
            wanted = needed if self._steps_too_large >= _STEPS_BEFORE_SHRINKING else roomy
        if not self.shapes.fits(wanted):
            wanted = self._shape_with()
        if wanted == needed:
            self._steps_too_large = 0
        if wanted != current or self._batch.is_tainted:
            self._batch.reshape(wanted)

    def _send_one_back(self) -> None:
        """The texts have outgrown the budget. The one with least to read again waits for room."""
        if self._joining:
            request, _ = self._joining.popitem()
        else:
            line = min(self._batch.requests, key=self._batch.length)
            request = self._batch.requests[line]
            if self.shapes.beams == 1:  # Beams start again.
                self._batch.note_progress(line)
            self._batch.remove(line)
        request.job.waiting.appendleft(request)

    def _read(self) -> bool:
        """In a shared batch, only a chunk's worth of short prompts and one of long ones. Says if any is now running."""
        allowance = chunk_sizes()[0] if self._is_shared else math.inf
        whole: list[Request] = []
        chunked, size, before = [], 0, len(self._joining)
        for request, reader in self._joining.items():
            length = max(len(request.source or request.text), 4)
            if reader is not None or (length > allowance and self._may_be_chunked(request)) or self._prefix(request):
                chunked.append(request)
            elif size + length <= allowance or not whole:
                whole.append(request)
                size += length
        if whole:
            prompts, lines = [request.source or request.text for request in whole], self.shapes.lines_for(len(whole))
            self._batch.add(whole, read_whole(self.model, self.flat, prompts, whole[0].job.editor, lines))
            for request in whole:
                del self._joining[request]
        for request in chunked:
            if allowance > 0:
                allowance = self._read_chunks(request, allowance)
        return len(self._joining) < before

    def _read_chunks(self, request: Request, allowance: float) -> float:
        """Returns what is left of `allowance`."""
        text, reader = request.text, self._joining[request]
        if reader is None:
            reader = ChunkReader(self.model, self.flat, text, self.shapes.slots_for(len(text)), self._prefix(request))
            self._joining[request] = reader
        while allowance > 0 and not reader.is_done:
            allowance -= reader.read_chunk()
        if reader.is_done:
            self._batch.add([request], [reader.reading()])
            del self._joining[request]
        return allowance

    def _may_be_chunked(self, request: Request) -> bool:
        return not request.source and request.job.editor is None

    def _prefix(self, request: Request) -> Prefix | None:
        if not self._may_be_chunked(request) or (on_accelerator() and len(self._joining) > _MOST_ACCELERATOR_PREFIXES):
            return None
        return self._prefixes.best_for(request.text)

    def _advance(self, has_joined: bool) -> None:
        batch = self._batch
        if not batch.requests:
            return
        steps, few = self._plan(has_joined)
        room = batch.shape.capacity - max(map(batch.length, batch.requests))
        start = time.perf_counter()
        taken = batch.advance(min(steps, room), few, self.spellings)
        seconds = _CALL_SECONDS * min(len(self._jobs), _MOST_CALLERS_COUNTED)
        self._timed_steps = math.ceil(taken * seconds / (time.perf_counter() - start))
        self._steps_too_large += taken
        for line, request in list(batch.requests.items()):
            is_done = batch.is_done(line)
            if is_done or request.job.streams:
                batch.note_progress(line)
                request.job.changed.append(request)
            if is_done:
                self._leave(line)

    def _plan(self, has_joined: bool) -> tuple[int, int]:
        """The most steps for the next call of the loop, and how few unfinished requests end it sooner."""
        running, lines = len(self._batch.requests), self._batch.shape.lines
        if not self._has_one_waiter:
            return 1 if has_joined or self._joining else self._timed_steps, running - 1
        steps = _ACCELERATOR_STEPS if on_accelerator() else _STEPS_PER_CALL
        if self._jobs[0].waiting:  # Prompts are read faster several at a time.
            return steps, running * 3 // 4
        shrinks = lines > self.shapes.fewest_lines and not on_accelerator()
        return steps, min(lines // 2, running - 1) if shrinks else 0

    def _leave(self, line: int) -> None:
        """A job's first text is kept for later calls. So is a reply that was cut short, which a next prompt holds."""
        request = self._batch.requests[line]
        length = self._batch.length(line) - 1  # The newest token has not been read.
        # A step sums in another order than a prompt's pass, and int8's rounding would magnify that last bit.
        if self.shapes.beams > 1 or is_quantized(self.model):
            length = len(request.prompt)
        slots = self.shapes.prefix_slots(length)
        is_worth_it = length >= SHORTEST and slots * cache_bytes_per_token(self.model) <= BUDGET_BYTES
        if is_worth_it and request is request.job.requests[0] and self._may_be_chunked(request):
            with own_mesh(self.model):
                if (prefix := self._batch.prefix(line, length, slots)) is not None:
                    self._prefixes.keep(prefix)
        self._batch.remove(line)


def _reach(request: Request, length: int, ahead: float) -> float:
    """An open-ended text gets its room as it grows. An edited one does not, since it could never give up its line."""
    if request.is_open_ended and (request.job.editor is None or ahead < math.inf):
        ahead = 1
    return min(length + ahead, request.limit)
