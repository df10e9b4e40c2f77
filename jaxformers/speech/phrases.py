"""The phrases that Whisper marks with its tokens for times."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxformers.speech.settings import Settings

TICK = 320
"""The samples from one time to the next: 20 ms."""


class Phrase(NamedTuple):
    start: int
    end: int | None
    """In samples from the window's start. None for a phrase that goes on past the window."""
    tokens: list[int]
    """With its times."""


def phrases_of(tokens: Sequence[int], settings: Settings) -> list[Phrase]:
    phrases: list[Phrase] = []
    for token in tokens:
        time = (token - settings.first_time) * TICK
        if token in settings.end:
            break
        if not phrases or phrases[-1].end is not None:
            phrases.append(Phrase(max(time, 0), None, []))
        elif time >= 0:
            phrases[-1] = phrases[-1]._replace(end=time)
        phrases[-1].tokens.append(token)
    return phrases
