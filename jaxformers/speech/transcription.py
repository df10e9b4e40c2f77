"""One recording, window by window.

A window ends in a pause if it can. Otherwise the next begins where its last whole phrase ended, by Whisper's own times,
which are often off by a word.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jaxformers.batching.sharing import Cancelled
from jaxformers.decoding.engine import Task
from jaxformers.decoding.requests import Features
from jaxformers.media.audio import RATE, Audio, Samples
from jaxformers.media.log_mel import log_mel
from jaxformers.media.processor import AudioProcessor
from jaxformers.speech.phrases import TICK, Phrase, phrases_of
from jaxformers.speech.transcript import Segment, Transcript, Word
from jaxformers.speech.window_decoder import Decoded, WindowDecoder
from jaxformers.speech.windows import Tape, last_pause, sounding
from jaxformers.speech.word_times import WordTimer

_MARGIN = RATE // 2
# Whisper must begin a phrase within a window's first second, so a longer silence would count as part of it.
_LONG_SILENCE = 3 * _MARGIN
_HOTTEST_TRUSTED = 0.5


class Heard(NamedTuple):
    """A segment as it is found, with what a server's clients also want to know."""

    segment: Segment
    spelt: str
    """With any space before it."""
    tokens: list[int]
    window_start: float
    window: Decoded


@dataclasses.dataclass
class _Progress:
    language: str | None
    previous: list[int]
    """What the next window is told came before it."""
    spelt: list[str] = dataclasses.field(default_factory=list)
    segments: list[Segment] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Transcription:
    processor: AudioProcessor
    decoder: WindowDecoder
    timer: WordTimer | None
    language: str | None
    prompt: list[int]
    on_seconds: Callable[[float], object]
    on_segment: Callable[[Heard], object]

    def of(self, audio: Audio) -> Task[Transcript]:
        progress, blocks = _Progress(self.language, self.prompt), cast(Any, audio.blocks())
        tape = Tape(blocks, self.processor.samples)
        with contextlib.closing(blocks):
            while len((window := tape.window())[0]):
                if self.decoder.is_cancelled():
                    raise Cancelled
                step = yield from self._window(*window, tape.start, progress)
                tape.advance(step)
                self.on_seconds(step / RATE)
        return Transcript("".join(progress.spelt).strip(), progress.language, progress.segments)

    def _window(self, samples: Samples, goes_on: bool, start: int, progress: _Progress) -> Task[int]:
        """Returns how many of the samples are done with."""
        if goes_on and (pause := last_pause(samples)):
            samples, goes_on = samples[:pause], False
        padded = np.pad(samples, (0, self.processor.samples - len(samples)))
        values = np.asarray(log_mel(padded[None], bands=self.processor.bands))[0]
        if (sound := sounding(values, len(samples))) is None:
            return len(samples) - min(_MARGIN, len(samples) // 2) * goes_on
        if sound[0] > _LONG_SILENCE:
            return sound[0] - _MARGIN
        whole_until = 0 if goes_on else sound[1] - _MARGIN

        features, settings = Features(values, len(padded) // TICK), self.decoder.settings
        try:
            decoded = yield from self.decoder.decode(features, progress.language, progress.previous, whole_until)
        finally:
            features.is_wanted = False
        if decoded is None:
            return len(samples)
        phrases, step = _settled(phrases_of(decoded.tokens, settings), len(samples), goes_on)
        progress.language = decoded.language
        for heard in self._heard(features, decoded, phrases, start, step):
            progress.spelt.append(heard.spelt)
            progress.segments.append(heard.segment)
            progress.previous = [*progress.previous[-self.decoder.config.max_length :], *heard.tokens]
            self.on_segment(heard)
        if decoded.temperature > _HOTTEST_TRUSTED or not settings.reads_previous:
            progress.previous = self.prompt
        return step

    def _heard(
        self, features: Features, decoded: Decoded, phrases: list[Phrase], start: int, length: int
    ) -> list[Heard]:
        """The phrases lie in so many samples from `start`."""
        settings, task = self.decoder.settings, self.decoder.task
        phrases = [phrase for phrase in phrases if settings.spelt(phrase.tokens).strip()]

        def seconds(samples: int) -> float:
            return (start + min(samples, length)) * 1000 // RATE / 1000

        timed: list[Any] = [None] * len(phrases)
        if self.timer is not None and phrases:
            texts = [[token for token in phrase.tokens if token < settings.end[0]] for phrase in phrases]
            opening, written = (
                settings.opening(decoded.language, task),
                "en" if task == "translate" else decoded.language,
            )
            timed = self.timer.words(features, -(-length // TICK), opening, texts, written)
        found = []
        for phrase, own in zip(phrases, timed, strict=True):
            text = settings.spelt(phrase.tokens).decode(errors="replace")
            words = own and [Word(seconds(first * TICK), seconds(last * TICK), word) for first, last, word in own]
            begins, ends = (
                (words[0].start, words[-1].end) if words else (seconds(phrase.start), seconds(phrase.end or length))
            )
            found.append(Heard(Segment(begins, ends, text.strip(), words), text, phrase.tokens, start / RATE, decoded))
        return found


def _settled(phrases: list[Phrase], length: int, goes_on: bool) -> tuple[list[Phrase], int]:
    """The phrases that stand, and how many samples they cover. The next window hears the rest again."""
    # Whisper may open one more phrase where the sound ends.
    phrases = [one for one in phrases if one.start < length and (goes_on or len(one.tokens) > 1)]
    whole = [phrase for phrase in phrases if phrase.end is not None]
    if not whole or (len(whole) == len(phrases) and not goes_on):
        return phrases, length
    # One that ends with the window may have been cut in mid-word.
    if goes_on and len(whole) > 1 and (whole[-1].end or 0) > length - 2 * _MARGIN:
        whole.pop()
    return whole, min(max(whole[-1].end or 0, _MARGIN), length)
