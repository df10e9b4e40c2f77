"""The shapes that a batch may take. Each is one compiled program, and each has a cost in cache."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from jaxformers.batching.packing import tokens_per_batch
from jaxformers.decoding.jobs import Request
from jaxformers.errors import InputError
from jaxformers.kernels.device import accelerator_bytes
from jaxformers.layers.sharding import axis_size
from jaxformers.models.forward import cache_bytes_per_token
from jaxformers.models.model import Model

_CACHE_BYTES = 2 * 10**9
# A prompt's beams cannot take turns, so they may pass the default budget, up to this.
_MOST_BEAM_BYTES = 4 * 10**9
# An encoder-decoder's rows end one by one. Each smaller batch would be one more program, for a few steps.
_FEWEST_DECODER_ROWS = 16


class Shape(NamedTuple):
    lines: int
    capacity: int
    """The tokens that a line has room for, in each beam."""
    source_slots: int


class Shapes:
    def __init__(self, model: Model, beams: int, budget: int | None) -> None:
        """`budget` is in bytes. The default has room for any one text that the model's window allows."""
        self.beams = beams
        self.is_coarse = False
        """Whether sizes take longer strides: more idle cache, but few enough programs to compile them all."""
        self._window, self._has_source = model.config.max_length, model.decoder is not None
        self._token_bytes, self._shards = cache_bytes_per_token(model), axis_size(model.mesh, "data")
        one_window = self.bytes_of(Shape(self._shards, self._window, 0)) // beams * (1 + self._has_source)
        self._budget = budget or max(_CACHE_BYTES, accelerator_bytes() // 4)
        self._budget_alone = budget or max(self._budget, one_window if beams == 1 else _MOST_BEAM_BYTES * self._shards)
        affordable = self._budget_alone // self.bytes_of(Shape(self._shards, 1, self._has_source))
        self._longest = self._window if beams > 1 else min(self._window, affordable)
        # Each batch of translations ends with a few long rows, so fewer and larger batches waste less.
        rows = max(min(64 * beams, 128) if self._has_source else 32, tokens_per_batch() // 32)
        self.most_requests = 2 ** (max(rows // beams, 1).bit_length() - 1)
        self.fewest_lines = self.lines_for(max(_FEWEST_DECODER_ROWS // beams, 1) if self._has_source else 1)
        """A batch does not shrink below this."""

    def lines_for(self, requests: int) -> int:
        return self._shards * 2 ** (-(-requests // self._shards) - 1).bit_length()

    def slots_for(self, length: int, least: int = 128) -> int:
        """It grows by strides with the text, so that a step's cost follows the text."""
        slots, stride = (512, 4) if self.is_coarse else (least, 2)
        while slots < length:
            slots *= stride
        return min(slots, max(self._longest, length))

    def prefix_slots(self, length: int) -> int:
        return min(max(128, 2 ** (length - 1).bit_length()), self._window)

    def holding(self, requests: int, longest: int, longest_source: int) -> Shape:
        source_slots = self.slots_for(longest_source, 64) if self._has_source else 0
        return Shape(self.lines_for(requests), self.slots_for(longest), source_slots)

    def bytes_of(self, shape: Shape) -> int:
        return shape.lines * (shape.capacity * self.beams + shape.source_slots) * self._token_bytes

    def fits(self, shape: Shape) -> bool:
        return self.bytes_of(shape) <= (self._budget_alone if shape.lines == self._shards else self._budget)

    def longest_alone(self, request: Request) -> int:
        """The greatest length within its limit that the budget holds, or else the least that adds a token."""
        lengths = range(len(request.prompt) + 1, request.limit + 1)
        fitting = bisect.bisect(lengths, False, key=lambda n: not self.fits(self.holding(1, n, len(request.source))))
        return lengths[max(fitting - 1, 0)]

    def check_fits(self, request: Request) -> None:
        shape = self.holding(1, request.limit, len(request.source))
        if self.fits(shape):
            return
        needed, length = self.bytes_of(shape), len(request.source or request.prompt)
        cost = f"needs {_size(needed)} of cache, but the limit is {_size(self._budget_alone)}"
        if self.beams == 1:
            raise InputError(
                f"A prompt of {length} tokens and a text of up to {request.limit} {cost}. "
                "Use a shorter prompt or max_new_tokens, or a larger cache_mb."
            )
        most = max(self._budget_alone * self.beams // needed, 1)
        raise InputError(
            f"num_beams={self.beams} on a prompt of {length} tokens {cost}. "
            f"Use at most {most} beams, or a shorter prompt and max_new_tokens."
        )

    def usual(self, longest: int) -> Iterator[Shape]:
        """All that fit, for texts of up to `longest` tokens."""
        sizes = sorted({self.slots_for(length) for length in range(1, min(longest, self._longest) + 1)})
        for slots in sizes[:1] if self._has_source else sizes:
            for lines in sorted({self.lines_for(count) for count in range(1, self.most_requests + 1)}):
                if self.fits(shape := Shape(lines, slots, slots * self._has_source)):
                    yield shape


def _size(count: int) -> str:
    return f"{count / 1e9:.2g} GB" if 1e9 <= count < 1e11 else f"{round(count / 1e6, 2):,g} MB"
