"""What was said and when, and its forms as a file."""

import dataclasses
import html
import json
import re
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Word:
    """A word with its punctuation, and when it was said, in seconds."""

    start: float
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Segment:
    """A phrase, and when it was said, in seconds. It has `words` only if they were asked for."""

    start: float
    end: float
    text: str
    words: list[Word] | None = None


@dataclasses.dataclass(frozen=True)
class Transcript:
    """All that was said. `language` is a code such as "en", or None if nothing was heard and none was given."""

    text: str
    language: str | None
    segments: list[Segment] = dataclasses.field(repr=False)


def as_text(transcript: Transcript) -> str:
    return "".join(f"{_one_line(segment)}\n" for segment in transcript.segments)


def as_json(transcript: Transcript) -> str:
    return json.dumps(dataclasses.asdict(transcript), ensure_ascii=False) + "\n"


def as_srt(transcript: Transcript) -> str:
    """SubRip has no escapes. An invisible word joiner keeps a player from reading text as a tag or a time."""
    cues = []
    for number, segment in enumerate(transcript.segments, 1):
        text = re.sub(r"(?<=[<{\\])|(?<=--)(?=>)", "\u2060", _one_line(segment))
        cues.append(f"{number}\n{_span(segment, ',')}\n{text}\n\n")
    return "".join(cues)


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(one, '.')}\n{html.escape(_one_line(one), quote=False)}\n\n" for one in transcript.segments)
    return "WEBVTT\n\n" + "".join(cues)


FORMATS: dict[str, Callable[[Transcript], str]] = {"text": as_text, "json": as_json, "srt": as_srt, "vtt": as_vtt}


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
