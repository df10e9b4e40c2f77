"""Whisper's tokens for times: the rules that they follow, and the phrases that they mark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxformers.speech.settings import Settings

TICK = 320
"""The samples from one time to the next: 20 ms."""


class TimestampRules:
    """A logits processor, after which scores are log-probabilities. Each phrase lies between two times, which rise."""

    def __init__(self, settings: Settings, prompt_length: int, has_beams: bool, whole_until: int = 0) -> None:
        """A phrase that begins before the sample `whole_until` is known not to be cut, and so must be written."""
        self._whole_until = settings.first_time + whole_until // TICK
        self._settings, self._begin, self._has_beams = settings, prompt_length, has_beams
        self._suppressed = np.array(settings.suppressed, np.int64)
        self._allowed_shares: dict[tuple[int, ...], float] = {}

    def __call__(self, tokens: Int[np.ndarray, " length"], scores: Float[np.ndarray, " vocab"]) -> np.ndarray:
        settings, text = self._settings, tokens[self._begin :].tolist()
        end, first = settings.end[0], settings.first_time
        before = 0.0 if self._has_beams else log_sum_exp(scores)  # Beams' are log-probabilities already.
        scores[self._suppressed] = scores[end + 1 : first] = -np.inf
        times = [token for token in text if token >= first]
        if not text:
            scores[:first] = scores[first + settings.latest_start + 1 :] = -np.inf
        elif text[-1] < first:
            scores[first : times[-1] + 1 if times else first] = -np.inf
        elif len(text) == 1 or text[-2] >= first:  # A phrase has begun.
            scores[first:] = -np.inf
            if len(text) > 1 and text[-1] < self._whole_until:
                scores[end] = -np.inf
        else:  # One has ended, and the next may begin at once.
            scores[:end] = scores[first : times[-1]] = -np.inf
        total = log_sum_exp(scores[first:])
        if total > scores[:first].max():  # Any one time may be unlikely, though some time is due.
            scores[:first] = -np.inf
        else:
            total = np.logaddexp(total, log_sum_exp(scores[:first]))
        if not self._has_beams:
            self._allowed_shares[tuple(text)] = float(total - before)
        scores -= np.float32(max(total, -1e30))
        return scores

    def mean_logprob(self, tokens: list[int], score: float, length_penalty: float) -> float:
        """Among the allowed tokens, from the `score` that the engine gave a text."""
        if self._has_beams:
            return score * len(tokens) ** (length_penalty - 1)
        return (score - sum(self._allowed_shares[tuple(tokens[:at])] for at in range(len(tokens)))) / len(tokens)


def log_sum_exp(scores: Float[np.ndarray, " count"]) -> float:
    best = float(scores.max(initial=-np.inf))
    return best if best == -np.inf else best + float(np.log(np.exp(scores - best).sum()))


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
