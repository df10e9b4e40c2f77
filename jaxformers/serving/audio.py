"""OpenAI's protocol: transcriptions and translations."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import ConfigDict, Field

from jaxformers.media.audio import RATE, Audio, Samples, open_audio
from jaxformers.runners.transcriber import Transcriber, transcripts
from jaxformers.serving import answers
from jaxformers.serving.bodies import Body, unsupported
from jaxformers.serving.openai import error_shape
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Get, PlainText, Post, Work
from jaxformers.speech.transcript import FORMATS, Transcript
from jaxformers.speech.transcription import Heard
from jaxformers.text.spoken_languages import LANGUAGE_NAMES


class TranslationForm(Body):
    model_config = ConfigDict(strict=False)  # A form's fields are all text.
    harmless = frozenset({"chunking_strategy"})

    file: UploadFile
    model: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0


class TranscriptionForm(TranslationForm):
    language: str | None = None
    granularities: list[Literal["word", "segment"]] = Field([], alias="timestamp_granularities[]")
    stream: bool = False


def transcriptions(body: TranscriptionForm, work: Work) -> Any:
    """OpenAI: what is said in a recording."""
    if body.granularities and body.response_format != "verbose_json":
        raise unsupported("timestamp_granularities", "It needs response_format=verbose_json.")
    if body.stream and body.response_format not in ("json", "text"):
        raise unsupported("stream", "A stream has only the text, so it needs response_format=json.")
    return _answer(body, work, "transcribe", body.language, "word" in body.granularities, body.stream)


def translations(body: TranslationForm, work: Work) -> Any:
    """OpenAI: what is said in a recording, in English."""
    return _answer(body, work, "translate", None, has_words=False, streams=False)


def _answer(body: TranslationForm, work: Work, task: str, language: str | None, has_words: bool, streams: bool) -> Any:
    transcriber, heard = work.runner(Transcriber, body.model), list[Heard]()
    with body.file.file as upload:
        audio = _within(work.settings.max_audio_seconds, open_audio(upload.read(), "`file`"))

    def on_segment(one: Heard) -> None:
        if streams:
            work.emit({"type": "transcript.text.delta", "delta": one.spelt if heard else one.spelt.lstrip()})
        heard.append(one)
        work.tokens_written += len(one.tokens)

    options: dict[str, Any] = {"prompt": body.prompt, "temperature": body.temperature, "on_segment": on_segment}
    (transcript,) = transcripts(
        transcriber, [audio], language=language, task=task, word_timestamps=has_words, **options
    )
    if streams:
        return work.emit({"type": "transcript.text.done", "text": transcript.text})
    if body.response_format == "json":
        return {"text": transcript.text}
    if body.response_format == "verbose_json":
        return _verbose(transcript, heard, task, audio.seconds, has_words)
    return PlainText(
        f"{transcript.text}\n" if body.response_format == "text" else FORMATS[body.response_format](transcript)
    )


def _within(most_seconds: int, audio: Audio) -> Audio:
    """A file may hold more than its packets state, so its samples are counted too."""

    def check(seconds: float) -> None:
        if seconds > most_seconds:
            raise Refusal(
                413, f"`file` lasts over the limit of {most_seconds} seconds. Send it in parts.", field="file"
            )

    def blocks() -> Iterator[Samples]:
        count = 0
        for block in audio.blocks():
            check((count := count + len(block)) / RATE - 1)
            yield block

    check(audio.seconds)
    return audio._replace(blocks=blocks)


def _verbose(transcript: Transcript, heard: list[Heard], task: str, seconds: float, has_words: bool) -> Any:
    segments = [
        {
            "id": number,
            "seek": round(100 * one.window_start),
            "start": one.segment.start,
            "end": one.segment.end,
            "text": one.spelt,
            "tokens": one.tokens,
            "temperature": one.window.temperature,
            "avg_logprob": one.window.logprob,
            "compression_ratio": one.window.compression,
            "no_speech_prob": one.window.no_speech,
        }
        for number, one in enumerate(heard)
    ]
    code = "en" if task == "translate" else transcript.language or ""
    answer = {"task": task, "language": LANGUAGE_NAMES.get(code, code), "duration": seconds, "text": transcript.text}
    words = [
        {"word": word.text, "start": word.start, "end": word.end} for one in heard for word in one.segment.words or ()
    ]
    return answer | {"segments": segments} | ({"words": words} if has_words else {})


_EVENTS = "A transcript.text.delta for each segment, and then transcript.text.done."
ROUTES: list[Get | Post] = [
    Post(
        "/v1/audio/transcriptions",
        TranscriptionForm,
        transcriptions,
        answers.Transcription,
        error_shape,
        events=_EVENTS,
        is_upload=True,
    ),
    Post("/v1/audio/translations", TranslationForm, translations, answers.Transcription, error_shape, is_upload=True),
]
