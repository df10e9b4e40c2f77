"""The host's side of generation: grouping prompts, and keeping the state no larger than it must be."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxformers.batching.packing import tokens_per_batch
from jaxformers.batching.running import FlatModel
from jaxformers.decoding import loop
from jaxformers.decoding.edits import Editor, Edits
from jaxformers.decoding.logprobs import Logprobs, TokenLogprob, listed
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import BUDGET_BYTES, SHORTEST, Prefix, Prefixes
from jaxformers.decoding.prompts import Shape, read_prompts
from jaxformers.decoding.rules import Rules
from jaxformers.decoding.search import Results, Search
from jaxformers.decoding.sources import read_sources, slots_for
from jaxformers.errors import InputError
from jaxformers.kernels.device import accelerator_bytes, on_accelerator
from jaxformers.layers.cross_attention import Source
from jaxformers.layers.sharding import axis_size
from jaxformers.models.config import Config
from jaxformers.models.forward import cache_bytes_per_token, empty_cache
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.models.weights import is_quantized

_FIRST_CAPACITY = 128
_CACHE_BYTES = 2**30
# A prompt's beams cannot be spread over several batches, so they may pass the bound above, up to this one.
_MOST_BEAM_BYTES = 4 * 10**9
# Between calls on a CPU, the host drops finished rows and notices Ctrl-C.
_STEPS_PER_CALL = 16
# An accelerator would be idle meanwhile, so it gets room for this many at once. Each step reads all that room.
_ACCELERATOR_STEPS = 2048
# An encoder-decoder's rows end one by one. Each smaller batch would be one more program, for a few steps.
_FEWEST_DECODER_ROWS = 16


class Request(NamedTuple):
    """One line of the batch: a prompt, or one of its samples."""

    prompt: Sequence[int]
    number: int
    sample: int
    source: Sequence[int] = ()
    """For an encoder-decoder, whose prompt is its start token."""


class Continuation(NamedTuple):
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length", "window"]
    logprobs: list[TokenLogprob] | None


def capacity_for(length: int, config: Config) -> int:
    """How many tokens a line has room for. It doubles as the text grows, so a step's cost follows the text."""
    return min(max(_FIRST_CAPACITY, _power_of_two(length)), config.max_length)


def _power_of_two(count: int) -> int:
    return 2 ** (count - 1).bit_length()


def group_requests(requests: Sequence[Request], options: Options, model: Model) -> Iterator[list[Request]]:
    """Batches of prompts of like length, each small enough for its cache to stay within bounds."""
    waiting = sorted(requests, key=lambda request: -len(request.source or request.prompt))
    start = 0
    while start < len(waiting):
        prompt, source = waiting[start].prompt, waiting[start].source
        token_bytes = cache_bytes_per_token(model)
        beam_bytes = capacity_for(options.limit(len(prompt)), model.config) * token_bytes
        source_bytes = slots_for(len(source)) * token_bytes if source else 0
        needed = beam_bytes * options.num_beams + source_bytes
        if options.num_beams > 1 and needed > _MOST_BEAM_BYTES:
            raise InputError(
                f"num_beams={options.num_beams} on a prompt of {len(source or prompt)} tokens needs "
                f"{needed / 1e9:.1f} GB of cache, but the limit is {_MOST_BEAM_BYTES / 1e9:g} GB. "
                f"Use at most {max(_MOST_BEAM_BYTES // beam_bytes, 1)} beams, or a shorter prompt and max_new_tokens."
            )
        # Each batch of translations ends with a few long rows, so fewer and larger batches waste less.
        rows = max(min(64 * options.num_beams, 128) if source else 32, tokens_per_batch() // 32)
        fitting = min(max(_CACHE_BYTES, accelerator_bytes() // 4) // needed, rows // options.num_beams)
        count = 2 ** (max(fitting, 1).bit_length() - 1)
        yield waiting[start : start + count]
        start += count


class Job(NamedTuple):
    """What all the batches of one call share."""

    model: Model
    flat: FlatModel
    options: Options
    rules: Rules
    prefixes: Prefixes
    editor: Editor | None


class Decoding:
    """One batch of prompts on its way to the end. It has read them once it is built."""

    def __init__(self, job: Job, requests: Sequence[Request], *, streams: bool = False) -> None:
        self._in_one_call = on_accelerator() and not streams
        room = _ACCELERATOR_STEPS if self._in_one_call else 1
        self._job, self._model = job, job.model
        self._live = np.arange(len(requests))  # The request on each line of the state.
        self._results: dict[int, list[Continuation]] = {}
        self._shards = axis_size(job.model.mesh, "data")
        search = _start(requests, self._lines_for(len(requests)), job.options, job.model.config, room)
        prompts, shape = [request.prompt for request in requests], Shape(*search.tokens.shape)
        self._source: Source | None = None
        fewest = 1 if job.model.decoder is None else max(_FEWEST_DECODER_ROWS // shape.beams, 1)
        self._fewest_lines = min(self._lines_for(fewest), shape.lines)
        with own_mesh(job.model):
            if job.model.decoder is not None:
                sources = [request.source for request in requests]
                self._source = read_sources(job.model, job.flat, sources, shape.lines, job.editor)
                self._cache = empty_cache(job.model, shape.lines, shape.capacity * shape.beams)
                self._search = jax.device_put(search)
                return
            self._cache, hidden = read_prompts(job.model, job.flat, prompts, shape, job.prefixes, job.editor)
            edits = {name: edit for name, edit in self._edits(shape.lines, 1).items() if name.startswith("head.")}
            self._search = loop.first_token(job.flat, search, hidden, job.rules, edits, job.options.mode)

    @property
    def done(self) -> bool:
        return bool(np.asarray(self._search.done).all())

    def complete(self) -> None:
        if self._in_one_call:
            self._run(steps=self._search.tokens.shape[2], few=0)
        while not self.done:
            self.advance(_ACCELERATOR_STEPS if self._in_one_call else _STEPS_PER_CALL)

    def advance(self, steps: int) -> None:
        with own_mesh(self._model):
            steps = min(steps, self._fit())
        lines = len(self._search.tokens)
        self._run(steps, few=lines // 2 if lines > self._fewest_lines else 0)

    def _run(self, steps: int, few: int) -> None:
        job, (lines, beams, capacity) = self._job, self._search.tokens.shape
        with own_mesh(self._model):
            edits = self._edits(lines * beams, capacity * beams)
            self._cache, self._search = loop.advance(
                job.flat,
                self._cache,
                self._source,
                self._search,
                job.rules,
                edits,
                np.int32(steps),
                np.int32(few),
                job.options.mode,
            )

    def results(self) -> list[list[Continuation]]:
        """For each request, its best continuations so far."""
        found, starts = jax.tree.map(np.asarray, (self._search.results, self._search.prompt_lengths))

        def continuation(line: int, beam: int) -> Continuation:
            new = (line, beam, slice(starts[line], found.lengths[line, beam]))
            ids, logprobs = found.tokens[new].tolist(), None
            if (wanted := self._job.options.logprobs) is not None:
                logprobs = listed(jax.tree.map(lambda x: x[new], found.logprobs), ids, wanted)
            is_full = found.lengths[line, beam] == self._job.options.limit(int(starts[line]))
            reason: Any = "stop" if found.stopped[line, beam] else "length" if is_full else "window"
            return Continuation(ids, float(found.scores[line, beam]), reason, logprobs)

        for line, request in enumerate(self._live.tolist()):
            self._results[request] = [continuation(line, beam) for beam in range(found.scores.shape[1])]
        return [self._results[request] for request in sorted(self._results)]

    def finish(self) -> None:
        """Leave the first line's cache to later calls. There can be no further step."""
        lines, beams, capacity = self._search.tokens.shape
        length = int(np.asarray(self._search.prompt_lengths)[0])
        # A step sums in another order than a prompt's pass, and int8's rounding would magnify that last bit.
        if beams == 1 and not is_quantized(self._model):
            length = int(np.asarray(self._search.lengths)[0]) - 1  # The newest token has not been read.
        fits = capacity * cache_bytes_per_token(self._model) <= BUDGET_BYTES
        # A call that Ctrl-C cut short may have given its cache away.
        is_whole = not any(array.is_deleted() for array in jax.tree.leaves(self._cache))
        if self._job.editor is None and self._source is None and length >= SHORTEST and fits and is_whole:
            with own_mesh(self._model):
                layers = [layer if lines == beams == 1 else loop.first_line(layer, beams) for layer in self._cache]
            self._job.prefixes.keep(Prefix(np.asarray(self._search.tokens)[0, 0, :length], tuple(layers)))
        self._cache = ()

    def _edits(self, rows: int, keys: int) -> Edits:
        source_keys = None if self._source is None else self._source.rows.shape[1]
        return {} if self._job.editor is None else self._job.editor.edits(rows, 1, keys, source_keys)

    def _lines_for(self, requests: int) -> int:
        return self._shards * _power_of_two(-(-requests // self._shards))

    def _fit(self) -> int:
        """Drop finished lines and grow the capacity where that is due. Returns the steps there is room for."""
        lines, beams, capacity = self._search.tokens.shape
        active = np.flatnonzero(~np.asarray(self._search.done))
        longest = int(np.asarray(self._search.lengths)[active].max())
        wanted = max(capacity, capacity_for(longest + 1, self._model.config))
        needed = max(self._lines_for(len(active)), self._fewest_lines)
        if wanted > capacity or needed < lines:
            self.results()
            kept = np.resize(active, needed).astype(np.int32)

            def resize(x: Any) -> np.ndarray:
                x = np.asarray(x)[kept]
                return np.pad(x, [(0, (wanted - capacity) * (axis == 2)) for axis in range(x.ndim)])

            search = jax.tree.map(resize, self._search)
            self._search = jax.device_put(search._replace(done=np.arange(len(kept)) >= len(active)))
            self._cache = tuple(loop.resize_layer(layer, kept, wanted * beams) for layer in self._cache)
            if self._source is not None:
                rows = np.asarray(self._source.rows)[kept]
                layers = tuple(loop.resize_layer(layer, kept, rows.shape[1]) for layer in self._source.layers)
                self._source = Source(jax.device_put(rows), layers)
            self._live = self._live[active]
        return wanted - longest


def _start(requests: Sequence[Request], lines: int, options: Options, config: Config, room: int) -> Any:
    """The state before any new token. Lines past the requests are finished from the start."""
    beams = options.num_beams
    longest = max(len(request.prompt) for request in requests)
    capacity = capacity_for(max(longest + 1, min(options.limit(longest), longest + room)), config)
    tokens, lengths = np.zeros((lines, beams, capacity), np.int32), np.ones(lines, np.int32)
    streams = np.zeros((lines, 4), np.uint32)
    for line, (prompt, index, sample, _) in enumerate(requests):
        tokens[line, :, : len(prompt)], lengths[line] = prompt, len(prompt)
        streams[line] = (*divmod(int(options.seed), 2**32), index, sample)
    nothing = np.full((lines, beams), -np.inf, np.float32)
    zeros = np.zeros((lines, beams), np.int32)
    logprobs = None if options.logprobs is None else Logprobs.blank(tokens.shape, options.logprobs, config.vocab_size)
    state: dict[str, Any] = {
        "tokens": tokens,
        "ancestry": np.zeros_like(tokens),
        # All beams begin alike, so only the first may branch.
        "scores": np.where(np.arange(beams) == 0, np.float32(0), nothing),
        "stop_states": zeros,
        "lengths": lengths,
        "prompt_lengths": lengths,
        "limits": np.minimum(list(map(options.limit, lengths.tolist())), config.max_length).astype(np.int32),
        "done": np.arange(lines) >= len(requests),
        "streams": streams,
        "logprobs": logprobs,
        "results": Results._make((tokens, zeros, nothing, zeros.astype(bool), logprobs)),
    }
    return Search(**state)
