"""Running a plan: it becomes arrays, for the programs in `step.py`. The runner owns the cache's memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed, pack, usual_batches
from jaxformers.batching.rows import make_rows
from jaxformers.decoding import multi_step, sampler
from jaxformers.decoding.edits import Editor, Edits
from jaxformers.decoding.pool import Pool, copy_pages
from jaxformers.decoding.requests import Request
from jaxformers.decoding.scheduler import Chunk, LogitRow, Plan
from jaxformers.decoding.step import StepInputs, edited_lines, encode_sources, padded, rows_spec, step
from jaxformers.decoding.time_rules import TimeTokens, time_rules
from jaxformers.kernels.cpu.host_calls import answering
from jaxformers.kernels.delta_rule_xla import CONTINUES, PADDING, Moves
from jaxformers.kernels.device import on_accelerator
from jaxformers.kernels.pages import PageMap
from jaxformers.layers.paged_cache import Memory
from jaxformers.layers.sharding import as_returned
from jaxformers.models.model import Model
from jaxformers.programs.program import Preparation, Program
from jaxformers.programs.signatures import FlatModel

_PADDING = np.array([0, 0, -1, -1, 0, 0, PADDING, -1], np.int32)
"""As one of a line's tokens. It has no tables."""


class _Line(NamedTuple):
    tokens: list[tuple[int, ...]]
    """Of each: id, index, where its table and its source's start, its source's last index, horizon, and moves."""
    table: list[int]
    source_table: list[int]
    owners: dict[int, LogitRow]
    """By the places of the tokens that get logits."""


def _line_of(chunks: list[Chunk], first_entry: int) -> _Line:
    line, last_request = _Line([], [], [], {}), None
    for chunk in chunks:
        request, sequence, start, end, sampled, _ = chunk
        if request is not last_request:  # A request's beams share one table of their source.
            source, last_request = (first_entry + len(line.source_table), len(request.source) - 1), request
            line.source_table.extend(request.source_pages)
        tokens = chunk.tokens_through(end)
        for index in range(start, end):
            if index >= end - sampled:
                line.owners[len(line.tokens)] = (chunk, index)
            token = tokens[index] if index < len(tokens) else -1 - (sequence.awaited or 0)
            moves = (sequence.state.read if index == start else CONTINUES, sequence.state.written.get(index, -1))
            line.tokens.append((token, index, first_entry + len(line.table), *source, sequence.horizon, *moves))
        line.table.extend(sequence.pages)
    return line


def _sees_scores(editor: Editor | None) -> bool:
    return editor is not None and editor.sees_scores


class ModelRunner:
    def __init__(self, model: Model, flat: FlatModel, pool: Pool, time_tokens: TimeTokens | None = None) -> None:
        self._model, self._flat, self._pool, self._time_tokens = model, flat, pool, time_tokens
        self._memory: Memory | None = None
        # On a CPU, planning would take its cores from the step that it ran beside.
        self.drawn_room = pool.shards * pool.limits.sequences if on_accelerator() else None
        """If a step may start before the host has the last one's tokens: how many of them it takes."""
        place = as_returned(model.mesh, PartitionSpec())
        self._none_drawn = jax.device_put(np.zeros(self.drawn_room, np.int32), place) if self.drawn_room else None

    def drop_memory(self) -> None:
        self._memory = None

    def run_step(
        self, plans: list[Plan], editor: Editor | None, drawn: Array | None
    ) -> tuple[Float[Array, "rows vocab"], list[LogitRow | None]]:
        """One plan for each shard. Returns the logits, and whose each row is."""
        memory, inputs, owners, edits = self._prepare(plans, editor, shortest=8)
        inputs = inputs._replace(drawn=self._none_drawn if drawn is None else drawn)
        self._memory, logits = step(self._flat, memory, inputs, edits, spelled_out=_sees_scores(editor))
        return logits, owners

    def run_steps(self, plan: Plan, editor: Editor | None, loop: multi_step.Loop) -> Any:
        """Several steps of a plan. Returns their record."""
        memory, inputs, _, edits = self._prepare([plan], editor, shortest=1)
        with answering(loop.host) as key:
            self._memory, record = multi_step.decode(
                self._flat, memory, inputs, loop._replace(host=key), edits, spelled_out=_sees_scores(editor)
            )
            return multi_step.Record._make(map(np.asarray, record))

    def preparations(self, longest_source: int) -> Iterator[Preparation]:
        """For every program that a call without edits may need."""
        model, pool, memory = self._model, self._pool, self._pool.layout()

        def of_model(program: Program, *arguments: Any) -> Preparation:
            return functools.partial(program.prepare, self._flat, memory, *arguments, {}, spelled_out=False)

        pool.new_memory()
        loops = [(1, False), (8, False)] + [(8, True)] * multi_step.can_fork(model)
        for rows, has_beams in () if model.mesh else loops:
            loop = multi_step.empty_loop(model, rows, has_beams)._replace(host=np.int32(0))
            yield of_model(multi_step.decode, self._flat_inputs([[]], rows)[0], loop)
        for length in sorted(set(map(padded, range(8, pool.limits.tokens + 1)))):
            inputs, owners = self._flat_inputs([[]] * pool.shards, length)
            yield of_model(step, inputs._replace(drawn=self._none_drawn))
            if length <= pool.limits.sequences:
                sharding = as_returned(model.mesh, rows_spec(model.mesh))
                logits = jax.ShapeDtypeStruct((len(owners), model.config.vocab_size), np.float32, sharding=sharding)
                for has_grammar in (False, True):
                    yield functools.partial(sampler.prepare_for, model, logits, self.drawn_room, has_grammar)
        yield functools.partial(sampler.uniforms.prepare, np.zeros(5, np.uint32))
        yield functools.partial(copy_pages.prepare, memory.pages, self._copies([[]] * pool.shards), mesh=model.mesh)
        batches: Any = ()
        if (media := model.backbone.spec.media) is not None:
            batches = [Packed.of_media(media, np.zeros((1, *media.shape), np.float32))]
        elif model.decoder is not None:
            batches = map(self._widened, usual_batches(model.config.max_length, longest_source, shards=pool.shards))
        for packed in {one.ids.shape: one for one in batches}.values():
            yield of_model(encode_sources, packed, self._source_map(packed, []))

    def _prepare(
        self, plans: list[Plan], editor: Editor | None, shortest: int
    ) -> tuple[Memory, StepInputs, list[LogitRow | None], Edits]:
        """The memory, with the plans' sources and copies in it, and what else the step takes."""
        memory, self._memory = self._memory or self._pool.new_memory(), None
        for packed, where in self._source_batches([plan.sources for plan in plans], editor):
            edits = {} if editor is None else editor.source_edits(*packed.ids.shape)
            memory = encode_sources(self._flat, memory, packed, where, edits, spelled_out=_sees_scores(editor))
        if any(plan.copies for plan in plans):
            copies = self._copies([plan.copies for plan in plans])
            memory = memory._replace(pages=copy_pages(memory.pages, copies, mesh=self._model.mesh))
        chunks = [plan.chunks for plan in plans]
        if editor is not None:
            inputs, owners = self._inputs_by_line(chunks)
            return memory, inputs, owners, editor.step_edits(inputs.own, inputs.source)
        length = max(shortest, *(sum(chunk.end - chunk.start for chunk in own) for own in chunks))
        return memory, *self._flat_inputs(chunks, padded(length)), {}

    def _flat_inputs(self, chunks: list[list[Chunk]], length: int) -> tuple[StepInputs, list[LogitRow | None]]:
        limits = self._pool.limits
        rows = min(length, limits.sequences)
        return self._inputs(chunks, length, rows, min(rows * self._pool.longest, limits.entries), by_line=False)

    def _inputs_by_line(self, chunks: list[list[Chunk]]) -> tuple[StepInputs, list[LogitRow | None]]:
        """For edits: a line for each sequence, padded on the left, so that its newest token is the last."""
        every = list(itertools.chain(*chunks))
        length, count = padded(max(chunk.end - chunk.start for chunk in every)), edited_lines(max(map(len, chunks)))
        entries = padded(max(8, *(max(len(chunk.sequence.pages), len(chunk.request.source_pages)) for chunk in every)))
        lines = [own[place : place + 1] for own in chunks for place in range(count)]
        return self._inputs(lines, length, 1, entries, by_line=True)

    def _inputs(
        self, lines: list[list[Chunk]], length: int, rows: int, entries: int, by_line: bool
    ) -> tuple[StepInputs, list[LogitRow | None]]:
        """Each line has room for `length` tokens, `rows` of logits, and so many `entries` of each table."""
        tokens = np.tile(_PADDING[:, None, None], (1, len(lines), length))
        tables, selected = np.zeros((2, len(lines), entries), np.int32), np.zeros((len(lines), rows), np.int32)
        owners: list[LogitRow | None] = []
        for number, chunks in enumerate(lines):
            line = _line_of(chunks, first_entry=number % (len(lines) // self._pool.shards) * entries)
            start = length - len(line.tokens) if by_line else 0
            tokens[:, number, start : start + len(line.tokens)] = np.reshape(line.tokens, (-1, len(_PADDING))).T
            tables[0, number, : len(line.table)] = line.table
            tables[1, number, : len(line.source_table)] = line.source_table
            selected[number, : len(line.owners)] = [start + place for place in line.owners]
            owners += [*line.owners.values(), *[None] * (rows - len(line.owners))]
        ids, indices, starts, source_starts, source_lasts, horizons, reads, writes = tokens
        own = PageMap._make((tables[0].ravel(), starts, indices))
        source = PageMap._make((tables[1].ravel(), source_starts, source_lasts)) if self._model.decoder else None
        live = (len(line.tokens), len(line.owners)) if len(lines) == 1 and not by_line else (ids.size, selected.size)
        moves = Moves._make((reads, writes)) if self._pool.slots else None
        times = self._time_tokens and time_rules(self._time_tokens, owners)
        rest = (None, moves, horizons if self._pool.horizon(1, 1) else None, times)
        return StepInputs._make((ids, own, source, selected, tuple(map(np.int32, live)), *rest)), owners

    def _copies(self, copies: list[list[tuple[int, int]]]) -> np.ndarray:
        pairs = np.full((len(copies), self._pool.limits.sequences, 2), -1, np.int32)
        for shard, own in enumerate(copies):
            pairs[shard, : len(own)] = np.reshape(own, (-1, 2))
        return pairs.reshape(-1, 2)

    def _source_batches(self, sources: list[list[Request]], editor: Editor | None) -> Iterator[tuple[Packed, PageMap]]:
        """Packed, or for edits each in a line of its own and padded on the left."""
        config, media = self._model.config, self._model.backbone.spec.media
        placed: list[tuple[int, Any]] = [(shard, one) for shard, own in enumerate(sources) for one in own]
        if not placed:
            return
        if media is not None:  # One is a batch of a good size by itself.
            for shard, request in placed:
                packed = Packed.of_media(media, request.source.values[None])
                yield packed, self._source_map(packed, [(shard, request)])
            return
        if editor is not None:
            length = padded(max(len(request.source) for _, request in placed))
            ids, members, indices = np.zeros((3, edited_lines(len(placed)), length), np.int32)
            members[:] = -1
            for row, (_, request) in enumerate(placed):
                own = slice(length - len(request.source), None)
                ids[row, own], members[row, own], indices[row, own] = request.source, row, range(len(request.source))
            packed = Packed(ids, indices + config.first_position, members, indices, None)
            yield packed, self._source_map(packed, placed)
            return
        rows = make_rows(config, [request.source for _, request in placed])
        for packed, members, _ in pack(rows, config.max_length, shards=self._pool.shards):
            packed = self._widened(packed)
            yield packed, self._source_map(packed, [placed[member] for member in members])

    def _widened(self, packed: Packed) -> Packed:
        """To one of the step's few sizes. Longer lines have a ladder of their own."""
        length = packed.ids.shape[1]
        room = ((0, 0), (0, padded(length) - length if length < 512 else 0))
        ids, positions, indices = (np.pad(x, room) for x in (packed.ids, packed.positions, packed.indices))
        return Packed(ids, positions, np.pad(packed.rows, room, constant_values=-1), indices, None)

    def _source_map(self, packed: Packed, placed: list[tuple[int, Request]]) -> PageMap:
        """`placed` has each row's shard and request. Every shard is told of all tokens, and keeps its own."""
        shards = self._pool.shards
        table = np.zeros((shards, packed.ids.size), np.int32)
        starts = np.full((shards, len(placed) + 1), -1, np.int32)  # The last is for padding, whose row is -1.
        used = 0
        for row, (shard, request) in enumerate(placed):
            table[shard, used : used + len(request.source_pages)], starts[shard, row] = request.source_pages, used
            used += len(request.source_pages)
        by_token = starts[:, packed.rows].reshape(-1, packed.ids.shape[1])
        return PageMap._make((table.ravel(), by_token, np.tile(packed.indices, (shards, 1))))
