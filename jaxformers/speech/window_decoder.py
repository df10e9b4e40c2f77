"""Decoding one window: its language, whether it holds speech, and its tokens, tried again while they look wrong."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxformers.decoding.engine import Task
from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Features, Job
from jaxformers.models.config import Config
from jaxformers.speech.phrases import TICK
from jaxformers.speech.settings import Settings

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class Decoded(NamedTuple):
    tokens: list[int]
    language: str | None
    temperature: float
    logprob: float
    """The mean over its tokens."""
    compression: float
    """How many times shorter zlib makes its text. Repetition raises it."""
    no_speech: float


@dataclasses.dataclass(frozen=True)
class WindowDecoder:
    config: Config
    settings: Settings
    task: str
    num_beams: int | None
    temperature: float
    """The first that is tried."""
    is_cancelled: Callable[[], bool]

    def decode(
        self, features: Features, language: str | None, previous: list[int], whole_until: int
    ) -> Task[Decoded | None]:
        """None if it holds no speech. A phrase that begins before the sample `whole_until` is known not to be cut."""
        settings, tries = self.settings, list[Decoded]()
        first = yield from self._first_logprobs(features)
        language = language or max(settings.languages, key=lambda code: first[settings.languages[code]])
        no_speech, half = math.exp(first[settings.no_speech]), self.config.max_length // 2
        opening = settings.opening(language, self.task)
        before = [settings.previous, *previous[1 - half :]] if previous else []
        for temperature in (self.temperature, *(one for one in _TEMPERATURES if one > self.temperature)):
            options = settings.options(temperature, self.num_beams, half)
            job = Job(options, whole_until=settings.first_time + whole_until // TICK, is_cancelled=self.is_cancelled)
            job.add(self.config, features, begun=opening, before_start=before)
            yield job
            # A beam's score has been divided by a power of its length already.
            power = 1 - options.length_penalty * (options.num_beams > 1)
            logprob, tokens = max((one.score / len(one.token_ids) ** power, one.token_ids) for one in job.results()[0])
            if logprob < settings.least_logprob and no_speech > settings.most_no_speech:
                return None
            text = settings.spelt(tokens).strip()
            tries.append(
                Decoded(tokens, language, temperature, logprob, len(text) / len(zlib.compress(text)), no_speech)
            )
            if tries[-1].compression <= settings.most_compression and logprob >= settings.least_logprob:
                return tries[-1]
        best = max(tries, key=lambda one: (one.compression <= settings.most_compression, one.logprob))
        return best._replace(temperature=tries[-1].temperature)

    def _first_logprobs(self, features: Features) -> Task[np.ndarray]:
        """After the start token comes a language's, or the one for no speech."""
        seen = []

        def keep(tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
            seen.append(logits)
            return logits

        job = Job(Options(max_new_tokens=1), processors=[keep], is_cancelled=self.is_cancelled)
        job.add(self.config, features)
        yield job
        return seen[-1] - np.logaddexp.reduce(seen[-1])
