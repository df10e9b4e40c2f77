"""Turning a job's progress into pieces of text."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.reader import Reader
from jaxformers.decoding.requests import Request
from jaxformers.replies.parser import Parts


class Piece(NamedTuple):
    """What one of `generate`'s results has gained. A result's pieces join to its parts and its logprobs."""

    number: int
    """The result's place among all of the call's, prompt by prompt."""
    parts: Parts
    logprobs: list[TokenLogprob] | None


class Detokenizer:
    def __init__(self, reader_for: Callable[[int], Reader]) -> None:
        """`reader_for` makes a new one for the prompt of that number."""
        self._reader_for = reader_for
        self._readers: dict[int, Reader] = {}
        self._told: dict[int, int] = {}

    def has_news(self, request: Request) -> bool:
        """For a job of one request. Beams settle on a text only at their end."""
        sequences = request.sequences if request.job.options.num_beams == 1 else []
        return bool(sequences) and len(sequences[0].tokens) - len(request.prompt) > self._told.get(0, 0)

    def pieces(self, request: Request, *, by_token: bool) -> Iterator[Piece]:
        """What has not been told of each of its results: in one piece, or else token by token but for beams."""
        # In this order, since the engine may be ending the request on another thread.
        options, sequences, results = request.job.options, request.sequences, request.results
        first = request.number * options.num_return_sequences + request.sample
        if results is not None:
            texts = [(result.token_ids, 0, result.logprobs or []) for result in results]
        elif options.num_beams == 1:
            texts = [(sequence.tokens, len(request.prompt), sequence.logprobs) for sequence in sequences]  # type: ignore[misc]
        else:
            return
        for number, (tokens, start, logprobs) in enumerate(texts, first):
            if number not in self._readers:
                self._readers[number] = self._reader_for(request.number)
            told, count = self._told.get(number, 0), len(tokens) - start
            self._told[number] = count
            size = 1 if by_token and options.num_beams == 1 else max(count, 1)
            for place in range(told, count, size):
                reason = results[number - first].finish_reason if results and place + size >= count else None
                parts = self._readers[number].add(tokens[start + place : start + place + size], reason)
                yield Piece(number, parts, None if options.logprobs is None else logprobs[place : place + size])
