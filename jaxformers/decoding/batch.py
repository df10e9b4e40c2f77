"""The requests that are running: a line of the state and of the cache for each.

Between calls of the loop the state is the host's, so that lines are given out and taken back without compiling.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxformers.batching.running import FlatModel
from jaxformers.decoding import loop
from jaxformers.decoding.jobs import Continuation, Request
from jaxformers.decoding.logprobs import Logprobs, alternatives_for, listed
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import Prefix
from jaxformers.decoding.prompts import Reading
from jaxformers.decoding.rules import Rules, make_rules, stacked
from jaxformers.decoding.search import Results, Search
from jaxformers.decoding.shapes import Shape
from jaxformers.decoding.stopping import Spellings
from jaxformers.layers.cache import resized, written
from jaxformers.layers.cross_attention import Source
from jaxformers.models.forward import cache_layout, empty_cache
from jaxformers.models.model import Model

_IDLE_RULES = make_rules(Options())


class Batch:
    def __init__(self, model: Model, flat: FlatModel, beams: int, usual: Options) -> None:
        """Its programs have room for the `usual` options, whether or not a request has them."""
        self._model, self._flat, self._beams = model, flat, beams
        self._usual = make_rules(usual)
        self._alternatives = alternatives_for(usual.logprobs, model.config.vocab_size)
        self.shape = Shape(0, 0, 0)
        self.requests: dict[int, Request] = {}
        """By line."""
        self.is_tainted = False
        """Whether a request has left NaN in a free line, where it would spread to the next."""
        self._search = self._blank(self.shape)
        self._rules: Rules | None = None
        self._cache: list[Any] = []
        self._source: list[Any] = []

    def length(self, line: int) -> int:
        return int(self._search.lengths[line])

    def is_done(self, line: int) -> bool:
        return bool(self._search.done[line])

    def reshape(self, shape: Shape) -> None:
        """Move the requests to the first lines of a new shape. The others are then zeros."""
        kept = list(self.requests)
        self._move_state(shape, kept, range(len(kept)))
        self.requests = dict(enumerate(self.requests.values()))
        lines = np.array([*kept, *[self.shape.lines] * (shape.lines - len(kept))], np.int32)
        for layers, slots in ((self._cache, shape.capacity * self._beams), (self._source, shape.source_slots)):
            if slots and not kept:
                layers.clear()
                layers.extend(empty_cache(self._model, shape.lines, slots))
            elif slots:
                for index in range(len(layers)):  # One at a time, so that the old cache goes as the new one comes.
                    layers[index] = resized(layers[index], lines, slots, 1)
        self.shape, self._rules, self.is_tainted = shape, None, False

    def add(self, requests: Sequence[Request], readings: Iterable[Reading]) -> None:
        """Give a free line to each request, with what was read of it."""
        free = [line for line in range(self.shape.lines) if line not in self.requests]
        lines = np.array(free[: len(requests)], np.int32)
        for line, request in zip(lines.tolist(), requests, strict=True):
            self._start(line, request)
        layers, stride = (self._source, 1) if self._source else (self._cache, self._beams)
        for reading in readings:
            line_by_token = np.where(reading.owners >= 0, lines[reading.owners], -1)
            places = jax.device_put((line_by_token, reading.indices * stride))
            for index, new in enumerate(reading.layers):
                layers[index] = written(layers[index], *places, new)
            if reading.last_hidden is not None:
                hidden = np.asarray(reading.last_hidden)[: len(reading.members)]
                self._search.last_hidden[lines[reading.members]] = hidden

    def remove(self, line: int) -> None:
        self.is_tainted |= not self._is_finite(line)
        self._search.done[line] = True
        del self.requests[line]
        self._rules = None

    def advance(self, steps: int, few: int, spellings: Spellings | None) -> int:
        """Take up to `steps` steps, but stop once only `few` requests are unfinished. Returns how many were taken."""
        before = self._search.lengths
        arguments = self._arguments(tuple(self._cache), tuple(self._source), spellings)
        cache, search = loop.advance(*arguments, np.int32(steps), np.int32(few))
        self._cache, self._search = list(cache), jax.tree.map(np.array, search)
        return int((self._search.lengths - before).max())

    def idle_arguments(self, shape: Shape, spellings: Spellings | None) -> tuple[Any, ...]:
        """For compiling ahead, by a batch that will not run."""
        self.shape, self._search = shape, self._blank(shape)
        source = cache_layout(self._model, shape.lines, shape.source_slots) if shape.source_slots else ()
        return self._arguments(cache_layout(self._model, shape.lines, shape.capacity), source, spellings)

    def _arguments(self, cache: loop.Layers, source: loop.Layers, spellings: Spellings | None) -> tuple[Any, ...]:
        """The loop's, but for the last two."""
        lines, capacity, source_slots = self.shape
        if self._rules is None:
            own = [self.requests[line].job.rules if line in self.requests else _IDLE_RULES for line in range(lines)]
            self._rules = jax.device_put(stacked(own, [self._usual]))
        edits: Any = {}
        if self.requests and (editor := next(iter(self.requests.values())).job.editor) is not None:
            edits = editor.edits(lines * self._beams, 1, capacity * self._beams, source_slots or None)
        source_rows: Any = np.full((lines, source_slots), -1, np.int32)
        for line, request in self.requests.items():
            source_rows[line, : len(request.source)] = 0
        encoded = Source(source_rows, source) if source else None
        spellings = spellings if self._rules.stop_transitions.size else None
        return self._flat, cache, encoded, self._search, self._rules, spellings, edits

    def _continuations(self, line: int) -> list[Continuation]:
        """A line's best so far."""
        request, results = self.requests[line], self._search.results
        options, start = request.job.options, len(request.prompt)
        found = []
        for beam in range(options.results_a_line):
            end = int(results.lengths[line, beam])
            ids, logprobs = results.tokens[line, beam, start:end].tolist(), None
            if options.logprobs is not None and results.logprobs is not None:
                logprobs = (request.found[0].logprobs or []) if request.found else []
                new = Logprobs._make(x[line, beam, start + len(logprobs) : end] for x in results.logprobs)
                logprobs = logprobs + listed(new, ids[len(logprobs) :], options.logprobs)
            was_forced = end == request.limit and bool(options.forced_eos_token_id)
            reason: Any = "stop" if results.stopped[line, beam] and not was_forced else "length"
            found.append(Continuation(ids, float(results.scores[line, beam]), reason, logprobs))
        return found

    def prefix(self, line: int, length: int, slots: int) -> Prefix | None:
        """A copy of the first tokens of a line's first beam, unless they are spoilt."""
        if not self._is_finite(line):
            return None
        only = np.array([line], np.int32)
        layers = tuple(resized(layer, only, slots, self._beams) for layer in self._cache)
        return Prefix(self._search.tokens[line, 0, :length].copy(), layers)

    def _is_finite(self, line: int) -> bool:
        return not np.isnan(self._search.scores[line]).any() and bool(np.isfinite(self._search.last_hidden[line]).all())

    def _start(self, line: int, request: Request) -> None:
        options, text = request.job.options, request.text
        if (wanted := alternatives_for(options.logprobs, self._model.config.vocab_size)) > self._alternatives:
            self._alternatives = wanted
            self._move_state(self.shape, list(self.requests), list(self.requests))
        search, score = self._search, request.found[0].score if request.found else 0
        search.tokens[line], search.ancestry[line] = 0, 0
        search.tokens[line, :, : len(text)] = text
        search.results.tokens[line] = search.tokens[line]
        search.scores[line] = search.results.scores[line] = -np.inf
        search.scores[line, 0] = score  # All beams begin alike, so only the first may branch.
        search.stop_states[line] = request.stop_state
        search.lengths[line], search.results.lengths[line] = len(text), len(text)
        search.prompt_lengths[line], search.limits[line] = len(request.prompt), request.limit
        search.done[line], search.results.stopped[line], search.just_read[line] = False, False, not request.source
        search.streams[line] = (*divmod(int(options.seed), 2**32), request.number, request.sample)
        self.requests[line], self._rules = request, None

    def note_progress(self, line: int) -> None:
        """Tell a line's request all that it needs to be shown, or to go on elsewhere."""
        request = self.requests[line]
        request.found, request.stop_state = self._continuations(line), int(self._search.stop_states[line, 0])
        request.is_done = self.is_done(line)

    def _move_state(self, shape: Shape, old_lines: Sequence[int], new_lines: Sequence[int]) -> None:
        search = self._blank(shape)
        old_arrays = dict(jax.tree.leaves_with_path(self._search))
        for path, new in jax.tree.leaves_with_path(search):
            if (old := old_arrays.get(path)) is not None and old_lines:
                common = tuple(slice(min(sizes)) for sizes in zip(old.shape[1:], new.shape[1:], strict=True))
                new[(list(new_lines), *common)] = old[(list(old_lines), *common)]
        self._search = search

    def _blank(self, shape: Shape) -> Any:
        by_line, by_beam, by_token = (
            (shape.lines,),
            (shape.lines, self._beams),
            (shape.lines, self._beams, shape.capacity),
        )

        def logprobs() -> Logprobs | None:
            return Logprobs.blank(by_token, self._alternatives) if self._alternatives else None

        results: dict[str, Any] = {
            "tokens": np.zeros(by_token, np.int32),
            "lengths": np.zeros(by_beam, np.int32),
            "scores": np.zeros(by_beam, np.float32),
            "stopped": np.zeros(by_beam, bool),
        }
        state: dict[str, Any] = {
            **{name: np.zeros(by_token, np.int32) for name in ("tokens", "ancestry")},
            **{name: np.ones(by_line, np.int32) for name in ("lengths", "prompt_lengths", "limits")},
            "scores": np.zeros(by_beam, np.float32),
            "stop_states": np.zeros(by_beam, np.int32),
            "done": np.ones(by_line, bool),
            "just_read": np.zeros(by_line, bool),
            "last_hidden": np.zeros((*by_line, self._model.config.hidden_size), np.float32),
            "streams": np.zeros((*by_line, 4), np.uint32),
            "logprobs": logprobs() if self._beams > 1 else None,
        }
        return Search(**state, results=Results(**results, logprobs=logprobs()))
