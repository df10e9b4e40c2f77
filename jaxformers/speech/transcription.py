"""One recording, window by window. Each begins where the last whole phrase ended."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxformers.batching.sharing import Cancelled
from jaxformers.decoding.engine import Task
from jaxformers.decoding.requests import Features
from jaxformers.media.audio import RATE, Audio
from jaxformers.media.log_mel import log_mel
from jaxformers.media.processor import AudioProcessor
from jaxformers.speech.timestamps import TICK, Phrase, phrases_of
from jaxformers.speech.transcript import Segment, Transcript, Word
from jaxformers.speech.window_decoder import Decoded, WindowDecoder
from jaxformers.speech.windows import Tape, first_sound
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
        language, previous, spelt, segments = self.language, self.prompt, [], []
        blocks: Any = audio.blocks()
        tape, length = Tape(blocks, self.processor.samples), self.processor.samples
        with contextlib.closing(blocks):
            while len((window := tape.window())[0]):
                if self.decoder.is_cancelled():
                    raise Cancelled
                samples, goes_on = window
                values = np.asarray(
                    log_mel(np.pad(samples, (0, length - len(samples)))[None], bands=self.processor.bands)
                )
                sound, step = first_sound(values[0], len(samples)), len(samples)
                if sound is None:
                    step -= min(_MARGIN, step // 2) * goes_on
                elif sound > _LONG_SILENCE:
                    step = sound - _MARGIN
                else:
                    features = Features(values[0], length // TICK)
                    try:
                        decoded = yield from self.decoder.decode(features, language, previous)
                    finally:
                        features.is_wanted = False
                    if decoded is not None:
                        language = decoded.language
                        phrases, step = _settled(
                            phrases_of(decoded.tokens, self.decoder.settings), len(samples), goes_on
                        )
                        for heard in self._heard(features, decoded, phrases, tape.start, step):
                            spelt.append(heard.spelt)
                            segments.append(heard.segment)
                            previous = [*previous[-self.decoder.config.max_length :], *heard.tokens]
                            self.on_segment(heard)
                        if decoded.temperature > _HOTTEST_TRUSTED or not self.decoder.settings.reads_previous:
                            previous = []  # Or one window's repeating would spread to the next.
                tape.advance(step)
                self.on_seconds(step / RATE)
        return Transcript("".join(spelt).strip(), language, segments)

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
            span = (words[0].start, words[-1].end) if words else (seconds(phrase.start), seconds(phrase.end or length))
            found.append(Heard(Segment(*span, text.strip(), words), text, phrase.tokens, start / RATE, decoded))
        return found


def _settled(phrases: list[Phrase], length: int, goes_on: bool) -> tuple[list[Phrase], int]:
    """The phrases that stand, and how many samples they cover. The next window hears the rest again."""
    phrases = [phrase for phrase in phrases if phrase.start < length]
    whole = [phrase for phrase in phrases if phrase.end is not None]
    if not whole or (len(whole) == len(phrases) and not goes_on):
        return phrases, length
    # One that ends with the window may have been cut in mid-word.
    if goes_on and len(whole) > 1 and (whole[-1].end or 0) > length - 2 * _MARGIN:
        whole.pop()
    return whole, min(max(whole[-1].end or 0, _MARGIN), length)
