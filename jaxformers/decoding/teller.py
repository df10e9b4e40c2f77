"""Turning a job's progress into pieces of text."""

from collections.abc import Callable, Iterator

from jaxformers.batching.calls import Piece
from jaxformers.decoding.jobs import Request
from jaxformers.decoding.transcript import Transcript


class Teller:
    def __init__(self, transcript_for: Callable[[int], Transcript]) -> None:
        """`transcript_for` makes a new one for the prompt of that number."""
        self._transcript_for = transcript_for
        self._transcripts: dict[int, Transcript] = {}
        self._told: dict[int, int] = {}

    def news_of(self, request: Request) -> Iterator[Piece]:
        """A piece for each token that has not been told. Beams, which come only at their end, get one each."""
        is_done = request.is_done  # Read first: the engine may be adding tokens on another thread.
        job = request.job
        for beam, found in enumerate(request.found):
            number = request.number * job.options.num_return_sequences + request.sample + beam
            if number not in self._transcripts:
                self._transcripts[number] = self._transcript_for(request.number)
            told, count = self._told.get(number, 0), len(found.token_ids)
            self._told[number] = count
            size = 1 if job.streams else max(count, 1)
            for start in range(told, count, size):
                new = slice(start, start + size)
                text = self._transcripts[number].add(found.token_ids[new], final=is_done and new.stop == count)
                yield Piece(number, text, None if found.logprobs is None else found.logprobs[new])
            if is_done and told == count and (held := self._transcripts[number].add([], final=True)):
                yield Piece(number, held, None if found.logprobs is None else [])
