"""Planning each step: who is admitted, who is preempted, and which tokens run. Plain Python, with no clock."""

import array
import collections
import itertools
from collections import abc
from typing import NamedTuple

from jaxformers.decoding.page_tables import PageTables
from jaxformers.decoding.requests import Job, Request, Sequence


class Limits(NamedTuple):
    tokens: int
    """In a step."""
    sequences: int
    """That run at once. A step gives logits for no more tokens than this."""
    entries: int
    """In the page tables of a step."""
    pages: int
    """That requests may hold together. One that runs alone may hold all that there are."""
    keys_a_token: float
    """Attending to so many keys costs as much as the rest of a token's work."""


class Chunk(NamedTuple):
    """A sequence's tokens from `start` to `end`. In decoding that is one, and perhaps a draft."""

    request: Request
    sequence: Sequence
    start: int
    end: int
    sampled: int
    """How many of the last of them get logits."""
    draft: tuple[int, ...] = ()
    """The last of them are these guesses, which are not yet the sequence's."""

    def tokens_through(self, index: int) -> array.array:
        """The text that the logits at `index` continue."""
        tokens = self.sequence.tokens
        return tokens + array.array("i", self.draft[: index - self.start]) if self.draft else tokens


LogitRow = tuple[Chunk, int]
"""Whose a row of logits is: a chunk, and the index of the token that it follows."""


class Plan(NamedTuple):
    sources: list[Request]
    """To be encoded first."""
    copies: list[tuple[int, int]]
    """Pages to be copied first, and where to."""
    chunks: list[Chunk]


class Scheduler:
    def __init__(self, tables: PageTables, limits: Limits) -> None:
        self.tables, self.limits = tables, limits
        self.waiting: dict[Job, collections.deque[Request]] = {}
        """A queue for every job, even if it is empty. The job that was last admitted from comes last."""
        self.running: list[Request] = []
        """Oldest first."""
        self._shortest_first = False
        self._just_prefilled: set[Job] = set()

    @property
    def load(self) -> int:
        return len(self.running) + sum(map(len, self.waiting.values()))

    def add(self, request: Request) -> None:
        self.waiting.setdefault(request.job, collections.deque()).append(request)

    def finish(self, request: Request) -> None:
        """It may have been preempted while its last token was awaited."""
        (self.running if request in self.running else self.waiting[request.job]).remove(request)
        self.tables.free(request)

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        self._just_prefilled.discard(job)
        for request in [request for request in self.running if request.job is job]:
            self.finish(request)

    def plan(self, jobs: abc.Container[Job]) -> Plan:
        """The next step, for some of the jobs. From here on its tokens count as computed."""
        plan, states = Plan([], [], []), self.tables.states
        if states is not None:
            states.end_step()
        for request in self.running:
            for sequence in request.sequences:
                self.tables.follow_horizon(request, sequence)
                self.tables.slide(sequence)
        promised = self._preempt()
        self._admit(jobs, promised, plan)
        if states is not None:
            states.begin_step(sum(request.job.options.num_beams for request in self.running))
        decodes: list[tuple[Request, Sequence]] = []
        prefills: list[tuple[Request, Sequence]] = []
        for request in self.running:
            for sequence in request.sequences if request.job in jobs else ():
                if left := sequence.length - sequence.computed:
                    is_decoding = left == 1 and sequence.computed >= len(request.prompt)
                    (decodes if is_decoding else prefills).append((request, sequence))
        if (decodes or prefills) and (decodes or prefills)[0][0].job.editor is not None:
            self._plan_edited(decodes, prefills, plan)
        else:
            self._plan_flat(decodes, prefills, plan)
        return plan

    def reserve(self, chunks: list[Chunk], tokens: int = 0) -> bool:
        """Give planned chunks room for their drafts or further `tokens`, up to a page, if that takes nobody's."""
        entries = sum(self.tables.entries(chunk.request, chunk.sequence, chunk.end + tokens) for chunk in chunks)
        if self.tables.allocator.held + len(chunks) > self.limits.pages or entries > self.limits.entries:
            return False
        states, horizon = self.tables.states, self.tables.horizon
        if any(horizon(len(one.request.prompt), one.end + tokens) != one.sequence.horizon for one in chunks):
            return False
        if states is not None and not states.has_room(sum(len(chunk.draft) for chunk in chunks)):
            return False
        for chunk in chunks:
            self.tables.grow(chunk.sequence, chunk.end + tokens)
            if states is not None:
                states.save_each(chunk.sequence, chunk.end)
        return True

    def _preempt(self) -> int:
        """The youngest give up their pages until the others have enough. Returns how many those will yet take."""
        needs = list(map(self.tables.needed, self.running))
        while len(self.running) > 1 and self.tables.allocator.held + sum(needs) > self.limits.pages:
            request = self.running[-1]
            self.finish(request)
            self.waiting[request.job].appendleft(request)
            needs.pop()
        return sum(needs)

    def _admit(self, jobs: abc.Container[Job], promised: int, plan: Plan) -> None:
        """The job with the fewest running goes first, and nobody passes a request that waits for room."""
        tables, running = self.tables, collections.Counter(request.job for request in self.running)
        sequences = sum(job.options.num_beams * count for job, count in running.items())
        most = min(self.limits.sequences, tables.states.most_sequences) if tables.states else self.limits.sequences
        while candidates := [job for job, queue in self.waiting.items() if queue]:
            job = min(candidates, key=running.__getitem__)
            request, beams = self.waiting[job][0], job.options.num_beams
            if job not in jobs or (self.running and sequences + beams > most):
                return
            if request.source and not self._may_encode(running[job] * beams, plan):
                return
            request.start()
            tables.follow_horizon(request, request.sequences[0])
            tables.reuse_prefix(request, request.sequences[0])
            if self.running and tables.allocator.held + promised + tables.needed(request) > self.limits.pages:
                tables.free(request)
                return
            if request.source and tables.place_source(request):
                plan.sources.append(request)
            self.running.append(self.waiting[job].popleft())
            self.waiting[job] = self.waiting.pop(job)
            running[job], sequences, promised = running[job] + 1, sequences + beams, promised + tables.needed(request)

    def _may_encode(self, own_sequences: int, plan: Plan) -> bool:
        """Sources are encoded faster several at a time, but other callers should not wait long for them."""
        if not plan.sources:
            return own_sequences <= self.limits.sequences * 3 // 4
        return len(self.waiting) == 1 or sum(len(request.source) for request in plan.sources) < self.limits.tokens

    def _plan_flat(
        self, decodes: list[tuple[Request, Sequence]], prefills: list[tuple[Request, Sequence]], plan: Plan
    ) -> None:
        """Decoding first, then as much prefill as the step holds."""
        # Every other time, so that a short prompt passes a long one and yet cannot starve it.
        self._shortest_first ^= len(prefills) > 1
        if self._shortest_first:
            prefills.sort(key=lambda pair: pair[1].length - pair[1].computed)
        tokens, rows, entries = self.limits.tokens, self.limits.sequences, self.limits.entries
        # While others wait for their next token, prefill may cost only a few times what their step does.
        allowance = tokens / 10 + 4 * len(decodes) if decodes and len(self.waiting) > 1 else float("inf")
        for place, (request, sequence) in enumerate(itertools.chain(decodes, prefills)):
            if not (tokens and rows) or allowance < 1:
                return
            count = 1
            if place >= len(decodes):
                self.tables.reuse_prefix(request, sequence)
                if self.tables.awaits_state(sequence):
                    continue
                cost = 1 + sequence.computed / self.limits.keys_a_token
                unsampled = max(request.first_sampled(sequence) - sequence.computed, 0)
                most = min(sequence.length - sequence.computed, tokens, unsampled + rows, allowance / cost)
                count = max(int(most), 1)
                allowance -= count * cost
            entries -= self.tables.entries(request, sequence, sequence.computed + count)
            if entries < 0:
                return
            self._add_chunk(request, sequence, count, plan)
            tokens, rows = tokens - count, rows - plan.chunks[-1].sampled

    def _plan_edited(
        self, decodes: list[tuple[Request, Sequence]], prefills: list[tuple[Request, Sequence]], plan: Plan
    ) -> None:
        """An edit sees whole prompts, or else one token of each sequence. So it does after a preemption, too."""
        prompts = [(request, sequence) for request, sequence in prefills if not sequence.computed]
        begun = [(request, sequence) for request, sequence in (*decodes, *prefills) if sequence.computed]
        # Prompts go first, but not twice running: one that is preempted again and again would starve the others.
        job = (prompts or begun)[0][0].job
        if begun and job in self._just_prefilled:
            prompts = []
        (self._just_prefilled.add if prompts else self._just_prefilled.discard)(job)
        for request, sequence in (prompts or begun)[: self.limits.sequences]:
            self._add_chunk(request, sequence, len(request.prompt) if prompts else 1, plan)

    def _add_chunk(self, request: Request, sequence: Sequence, count: int, plan: Plan) -> None:
        start, end = sequence.computed, sequence.computed + count
        plan.copies.extend(self.tables.allocate_slots(request, sequence, end))
        sampled = max(end - max(start, request.first_sampled(sequence)), 0)
        plan.chunks.append(Chunk(request, sequence, start, end, sampled))
