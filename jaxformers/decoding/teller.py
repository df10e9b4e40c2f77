"""Turning a job's progress into pieces of text."""

from collections.abc import Callable, Iterator

from jaxformers.batching.calls import Piece
from jaxformers.decoding.jobs import Request
from jaxformers.decoding.transcript import Transcript


class Teller:
    def __init__(self, transcript_for: Callable[[int], Transcript], *, by_token: bool) -> None:
        """`transcript_for` makes a new one for the prompt of that number."""
        self._transcript_for, self._by_token = transcript_for, by_token
        self._transcripts: dict[int, Transcript] = {}
        self._told: dict[int, int] = {}

    def news_of(self, request: Request) -> Iterator[Piece]:
        """What has not been told, for each of its results: token by token, or in one piece."""
        is_done = request.is_done  # Read first: the engine may be adding tokens on another thread.
        job = request.job
        for beam, found in enumerate(request.found):
            number = request.number * job.options.num_return_sequences + request.sample + beam
            if number not in self._transcripts:
                self._transcripts[number] = self._transcript_for(request.number)
            told, count = self._told.get(number, 0), len(found.token_ids)
            self._told[number] = count
            size = 1 if self._by_token and job.streams else max(count, 1)
            for start in range(told, count, size):
                new = slice(start, start + size)
                text = self._transcripts[number].add(found.token_ids[new], final=is_done and new.stop >= count)
                yield Piece(number, text, None if found.logprobs is None else found.logprobs[new])
            if is_done and told == count and (held := self._transcripts[number].add([], final=True)):
                yield Piece(number, held, None if found.logprobs is None else [])
