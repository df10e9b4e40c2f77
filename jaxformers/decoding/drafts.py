"""Speculative decoding: guessing a text's next tokens, so that one step can check several.

The step gives logits after each guess, and they are sampled as they would have been one by one. Its tokens are kept up
to the first that differs from the guess. So a draft decides only how many tokens a step gives, and never which.
"""

import array
import dataclasses
from typing import Protocol

from jaxformers.decoding.multi_step import MOST_STEPS, decodes
from jaxformers.decoding.requests import Pace
from jaxformers.decoding.scheduler import Chunk

# With its own token, a lone sequence fills the smallest step. So many rows cost little more than one does.
_LONGEST_DRAFT = 7
# Each sequence takes two of these, so a batch of eight is full.
_ROOM = 16
# In steps: what leaving the loop of several steps costs, and each further row.
_CALL_COST, _ROW_COST = 0.25, 0.07
# After drafts that lost time, a drafter rests until that loss is this share of the steps.
_BEARABLE_LOSS, _LONGEST_REST = 0.03, 128


class Drafter(Protocol):
    def cost(self, count: int) -> float:
        """Of guessing so many tokens, in steps."""

    def guess(self, wanted: dict[Chunk, int]) -> dict[Chunk, tuple[int, ...]]:
        """For some of the chunks, up to so many next tokens."""


class Forced:
    """Where a grammar leaves no choice, as in the keys of an object, a guess cannot fail."""

    def cost(self, count: int) -> float:
        return 0

    def guess(self, wanted: dict[Chunk, int]) -> dict[Chunk, tuple[int, ...]]:
        guides = {chunk: chunk.request.guide for chunk in wanted if chunk.request.guide is not None}
        return {chunk: tuple(guide.forced(chunk.sequence.tokens)[: wanted[chunk]]) for chunk, guide in guides.items()}


class PromptLookup:
    """Where a text's last few tokens have come before, it guesses that the same will follow."""

    def cost(self, count: int) -> float:
        return 0

    def guess(self, wanted: dict[Chunk, int]) -> dict[Chunk, tuple[int, ...]]:
        found = {}
        for chunk, count in wanted.items():
            is_quoting = chunk.sequence.paces[self].gain > 1
            tokens = array.array("i", chunk.request.source) + chunk.sequence.tokens
            found[chunk] = look_up(tokens, count, (16, 8, 4, 3, 2, 1) if is_quoting else (16, 8, 4, 3))
        return found


def look_up(tokens: array.array, count: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """What followed the last earlier run that equals the end of `tokens`, for the first of `sizes` that has one."""
    text, width = tokens.tobytes(), tokens.itemsize
    for size in sizes:
        ending = text[-size * width :]
        at = text.rfind(ending, 0, -width)
        while at > 0 and at % width:  # A match may begin within a token.
            at = text.rfind(ending, 0, at + len(ending) - 1)
        if at >= 0:
            following = tokens[at // width + size :][:count]
            return tuple((following * count)[:count])  # If it runs into the end, the text is repeating itself.
    return ()


def _cost(drafter: Drafter, count: int) -> float:
    """Of making and checking a draft, in steps."""
    return _CALL_COST + count * _ROW_COST + drafter.cost(count)


@dataclasses.dataclass
class Speculation:
    """Decides who drafts, and how much. It goes by counts, and not by a clock, so that runs repeat."""

    drafters: list[Drafter]
    """The cheapest first."""
    drafted: int = 0
    accepted: int = 0
    _crowd: float = 1
    """How many sequences of the last step waited for each draft."""

    def with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """A step's chunks, each with its draft if it gets one."""
        drafts: dict[Chunk, Chunk] = {}
        for drafter in self.drafters if self._may_draft(chunks) else ():
            wanted = {}
            for chunk in chunks:
                pace = chunk.sequence.paces.setdefault(drafter, Pace())
                count = min(pace.length, _ROOM // len(chunks) - 1, chunk.request.limit - chunk.end - 1)
                if chunk not in drafts and chunk.end >= pace.rests_until and count > _cost(drafter, count):
                    wanted[chunk] = count
            for chunk, draft in drafter.guess(wanted).items():
                if chunk.request.guide is not None:
                    draft = tuple(chunk.request.guide.allowed_start(chunk.sequence.tokens, draft))
                if draft:
                    chunk.sequence.drafter = drafter
                    drafts[chunk] = chunk._replace(end=chunk.end + len(draft), sampled=1 + len(draft), draft=draft)
        self._crowd = len(chunks) / max(len(drafts), 1)
        return [drafts.get(chunk, chunk) for chunk in chunks]

    def steps_until_next_try(self, chunks: list[Chunk]) -> int:
        """For a step with no draft. Each time that there is none, twice as many steps go by before the next try."""
        if not self._may_draft(chunks):
            return MOST_STEPS
        steps = min(chunk.sequence.patience for chunk in chunks)
        for chunk in chunks:
            chunk.sequence.patience = min(2 * chunk.sequence.patience, MOST_STEPS)
        return steps

    def learn(self, chunk: Chunk, accepted: int) -> None:
        sequence, drafted = chunk.sequence, len(chunk.draft)
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        pace = sequence.paces[sequence.drafter]
        pace.gain = 0.75 * pace.gain + accepted - _cost(sequence.drafter, drafted) * self._crowd
        pace.length = min(2 * pace.length, _LONGEST_DRAFT) if accepted == drafted else max(pace.length - 1, 4)
        if pace.gain > 0:
            pace.rest = max(pace.rest // 2, 1)
            if not isinstance(sequence.drafter, Forced):  # The loop itself stops where tokens are forced.
                sequence.patience = 1
        else:
            pace.gain, pace.rest = 0, min(max(4 * pace.rest, int(-pace.gain / _BEARABLE_LOSS)), _LONGEST_REST)
            pace.rests_until = len(sequence.tokens) + pace.rest

    def _may_draft(self, chunks: list[Chunk]) -> bool:
        jobs = (chunk.request.job for chunk in chunks)  # A user's function must not be shown a text that is a guess.
        are_plain = all(job.options.num_beams == 1 and not job.editor and not job.processors for job in jobs)
        return bool(self.drafters) and 2 * len(chunks) < _ROOM and are_plain and all(map(decodes, chunks))
