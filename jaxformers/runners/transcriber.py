"""Speech to text, with Whisper."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxformers.decoding.engine import Engine
from jaxformers.errors import InputError, check_choice
from jaxformers.media.audio import Audio, one_or_many_clips, open_audio
from jaxformers.models.model import Model
from jaxformers.models.processors import audio_processor
from jaxformers.progress import progress
from jaxformers.runners.runner import CHARACTERS_A_TOKEN, Runner
from jaxformers.speech.settings import Settings
from jaxformers.speech.transcript import Transcript
from jaxformers.speech.transcription import Heard, Transcription
from jaxformers.speech.window_decoder import WindowDecoder
from jaxformers.speech.word_times import WordTimer
from jaxformers.text.checks import checked_text
from jaxformers.text.tokenizer import codec_of

_RECORDINGS_AT_ONCE = 8


class Transcriber(Runner):
    """Writes down, or translates into English, speech of any length.

    >>> jf.Transcriber("openai/whisper-tiny").transcribe(np.zeros(16_000)).text
    ''
    """

    _head, _reads, _cuts_nothing = "seq2seq-lm", ("input_features",), True

    def _use(self, model: Model, mesh: Mesh | None) -> None:
        super()._use(model, mesh)
        if self.tokenizer is None:
            raise InputError(
                "A Transcriber needs the model's tokenizer. Pass tokenizer=, or a name or folder that has one."
            )
        self._settings = Settings(self._model.config, codec_of(self.tokenizer))
        self._processor = audio_processor(self._model)
        self._engine = Engine(self._model, self._flat, time_tokens=self._settings.time_tokens)

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        word_timestamps: bool = False,
        prompt: str | None = None,
        num_beams: int | None = None,
    ) -> Any:
        """A `Transcript`, or a list of them for a list of recordings, which then share their batches.

        Args:
            audio: The path or the bytes of an audio or video file, or samples at 16 kHz.
            language: A code such as "fr", or a name. By default it is the checkpoint's, or else is detected.
            task: "transcribe", or "translate" for English.
            word_timestamps: Whether each segment gets its `words`.
            prompt: Text that each window is told came before it, such as names in their right spelling.
            num_beams: 5 is slower than the default of 1, and on hard recordings more accurate.

        >>> jf.Transcriber("openai/whisper-tiny").transcribe(np.zeros(16_000), language="French").language
        'fr'
        """
        clips, single = one_or_many_clips(audio)
        names = ["The audio"] if single else [f"Recording {index}" for index in range(len(clips))]
        options: dict[str, Any] = {"word_timestamps": word_timestamps, "prompt": prompt, "num_beams": num_beams}
        found = transcripts(self, list(map(open_audio, clips, names)), language=language, task=task, **options)
        return found[0] if single else found

    def warm_up(self) -> None:
        """Compile now what `transcribe` will run, unless it times words."""
        self._compile(self._engine.preparations(longest_source=0))
        self._processor(np.zeros(1, np.float32))


def transcripts(
    transcriber: Transcriber,
    recordings: Sequence[Audio],
    *,
    language: str | None,
    task: str,
    word_timestamps: bool,
    prompt: str | None,
    num_beams: int | None = None,
    temperature: float = 0.0,
    on_segment: Callable[[Heard], object] = lambda heard: None,
) -> list[Transcript]:
    model, settings, client = transcriber._model, transcriber._settings, transcriber._client
    check_choice("word_timestamps", word_timestamps, (True, False))
    settings.options(temperature, num_beams, 1)
    language = settings.language(language, task)
    # Only its end is read, so the rest need not be tokenized.
    ids = settings.prompt_ids(
        "" if prompt is None else checked_text(prompt, "prompt")[-CHARACTERS_A_TOKEN * model.config.max_length :]
    )
    decoder = WindowDecoder(model.config, settings, task, num_beams, temperature, client.is_gone)
    timer = WordTimer(model, transcriber._flat, settings) if word_timestamps else None
    total = round(sum(audio.seconds for audio in recordings))
    with progress(total, "s", is_quiet=client.is_remote) as advance:
        transcription = Transcription(
            transcriber._processor, decoder, timer, language, ids, lambda seconds: advance(round(seconds)), on_segment
        )
        return transcriber._engine.drive(map(transcription.of, recordings), _RECORDINGS_AT_ONCE)
