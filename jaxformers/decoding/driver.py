"""The host's side of generation: grouping prompts, and keeping the state no larger than it must be."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxformers.batching.packing import pack, tokens_per_batch
from jaxformers.batching.rows import make_rows
from jaxformers.batching.running import FlatModel
from jaxformers.decoding import loop
from jaxformers.decoding.options import Options
from jaxformers.decoding.rules import Rules
from jaxformers.decoding.search import Results, Search
from jaxformers.errors import InputError
from jaxformers.layers.sharding import axis_size
from jaxformers.models.config import Config
from jaxformers.models.forward import (
    cache_bytes_per_token,
    empty_cache,
)
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh

_FIRST_CAPACITY = 128
_CACHE_BYTES = 2**30
# A prompt's beams cannot be spread over several batches, so they may pass the bound above, up to this one.
_MOST_BEAM_BYTES = 4 * 10**9
# Between calls the host drops finished rows and notices Ctrl-C.
_STEPS_PER_CALL = 16


class Request(NamedTuple):
    """One line of the batch: a prompt, or one of its samples."""

    prompt: Sequence[int]
    number: int
    sample: int


class Continuation(NamedTuple):
    token_ids: list[int]
    score: float
    stopped: bool


def capacity_for(length: int, config: Config) -> int:
    """How many tokens a line has room for. It doubles as the text grows, so a step's cost follows the text."""
    return min(max(_FIRST_CAPACITY, _power_of_two(length)), config.max_length)


def _power_of_two(count: int) -> int:
    return 2 ** (count - 1).bit_length()


def group_requests(requests: Sequence[Request], options: Options, model: Model) -> Iterator[list[Request]]:
    """Batches of prompts of like length, each small enough for its cache to stay within bounds."""
    waiting = sorted(requests, key=lambda request: -len(request.prompt))
    start = 0
    while start < len(waiting):
        capacity = capacity_for(len(waiting[start].prompt) + options.max_new_tokens, model.config)
        beam_bytes = capacity * cache_bytes_per_token(model)
        needed = beam_bytes * options.num_beams
        if options.num_beams > 1 and needed > _MOST_BEAM_BYTES:
            raise InputError(
                f"num_beams={options.num_beams} on a prompt of {len(waiting[start].prompt)} tokens needs "
                f"{needed / 1e9:.1f} GB of cache, but the limit is {_MOST_BEAM_BYTES / 1e9:g} GB. "
                f"Use at most {max(_MOST_BEAM_BYTES // beam_bytes, 1)} beams, or a shorter prompt and max_new_tokens."
            )
        fitting = min(_CACHE_BYTES // beam_bytes, max(32, tokens_per_batch() // 32)) // options.num_beams
        count = 2 ** (max(fitting, 1).bit_length() - 1)
        yield waiting[start : start + count]
        start += count


class Decoding:
    """One batch of prompts on its way to the end. It has its first token once it is built."""

    def __init__(
        self, model: Model, flat: FlatModel, requests: Sequence[Request], options: Options, rules: Rules
    ) -> None:
        self._model, self._flat, self._rules, self._options = model, flat, rules, options
        self._live = np.arange(len(requests))  # The request on each line of the state.
        self._results: dict[int, list[Continuation]] = {}
        self._shards = axis_size(model.mesh, "data")
        with own_mesh(model):
            self._cache, self._search = self._read_prompts(requests)

    def _read_prompts(self, requests: Sequence[Request]) -> tuple[loop.Layers, Search]:
        model, flat, options = self._model, self._flat, self._options
        search = _start(requests, self._lines_for(len(requests)), options, model.config)
        lines, beams, capacity = search.tokens.shape

        cache = empty_cache(model, lines, capacity * beams)
        last_hidden = np.zeros((lines, model.config.hidden_size), np.float32)
        rows = make_rows(model.config, [request.prompt for request in requests])
        for packed, members, _ in pack(rows, model.config.max_length, shards=self._shards):
            hidden, present = loop.read_prompts(flat, packed)
            line = np.where(packed.rows >= 0, members[packed.rows], -1).astype(np.int32)
            places = jax.device_put((line, packed.indices * beams))
            cache = tuple(loop.store(layer, *places, new) for layer, new in zip(cache, present, strict=True))
            last_hidden[members] = np.asarray(hidden)[: len(members)]
        return cache, loop.first_token(flat, search, last_hidden, self._rules, options.mode)

    @property
    def done(self) -> bool:
        return bool(np.asarray(self._search.done).all())

    def advance(self, steps: int = _STEPS_PER_CALL) -> None:
        with own_mesh(self._model):
            steps = min(steps, self._fit())
            self._cache, self._search = loop.advance(
                self._flat, self._cache, self._search, self._rules, np.int32(steps), self._options.mode
            )

    def results(self) -> list[list[Continuation]]:
        """For each request, its best continuations so far."""
        tokens, lengths, scores, stopped = map(np.asarray, self._search.results)
        starts = np.asarray(self._search.prompt_lengths)
        for line, request in enumerate(self._live.tolist()):
            self._results[request] = [
                Continuation(
                    tokens[line, beam, starts[line] : lengths[line, beam]].tolist(),
                    float(scores[line, beam]),
                    bool(stopped[line, beam]),
                )
                for beam in range(scores.shape[1])
            ]
        return [self._results[request] for request in sorted(self._results)]

    def _lines_for(self, requests: int) -> int:
        return self._shards * _power_of_two(-(-requests // self._shards))

    def _fit(self) -> int:
        """Drop finished lines and grow the capacity where that is due. Returns the steps there is room for."""
        lines, beams, capacity = self._search.tokens.shape
        active = np.flatnonzero(~np.asarray(self._search.done))
        longest = int(np.asarray(self._search.lengths)[active].max())
        wanted = max(capacity, capacity_for(longest + 1, self._model.config))
        if wanted > capacity or self._lines_for(len(active)) < lines:
            self.results()
            kept = np.resize(active, self._lines_for(len(active))).astype(np.int32)

            def resize(x: Any) -> np.ndarray:
                x = np.asarray(x)[kept]
                return np.pad(x, ((0, 0), (0, 0), (0, wanted - capacity))) if x.ndim == 3 else x

            search = jax.tree.map(resize, self._search)
            self._search = jax.device_put(search._replace(done=np.arange(len(kept)) >= len(active)))
            self._cache = tuple(loop.resize_layer(layer, kept, wanted * beams) for layer in self._cache)
            self._live = self._live[active]
        return wanted - longest


def _start(requests: Sequence[Request], lines: int, options: Options, config: Config) -> Any:
    """The state before any new token. Lines past the requests are finished from the start."""
    beams = options.num_beams
    capacity = capacity_for(max(len(request.prompt) for request in requests) + 1, config)
    tokens, lengths = np.zeros((lines, beams, capacity), np.int32), np.ones(lines, np.int32)
    streams = np.zeros((lines, 4), np.uint32)
    for line, (prompt, index, sample) in enumerate(requests):
        tokens[line, :, : len(prompt)], lengths[line] = prompt, len(prompt)
        streams[line] = (*divmod(int(options.seed), 2**32), index, sample)
    nothing = np.full((lines, beams), -np.inf, np.float32)
    zeros = np.zeros((lines, beams), np.int32)
    state: dict[str, Any] = {
        "tokens": tokens,
        "ancestry": np.zeros_like(tokens),
        # All beams begin alike, so only the first may branch.
        "scores": np.where(np.arange(beams) == 0, np.float32(0), nothing),
        "stop_states": zeros,
        "lengths": lengths,
        "prompt_lengths": lengths,
        "limits": np.minimum(lengths + options.max_new_tokens, config.max_length).astype(np.int32),
        "done": np.arange(lines) >= len(requests),
        "streams": streams,
        "results": Results._make((tokens, zeros, nothing, zeros.astype(bool))),
    }
    return Search(**state)
