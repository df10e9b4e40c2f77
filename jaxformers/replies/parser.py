"""Sorting a reply into text, reasoning and tool calls as it grows. How it is cut into pieces changes nothing."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import regex

from jaxformers.replies.calls import calls_in
from jaxformers.replies.response_template import Field, Mark
from jaxformers.text.messages import ToolCall
from jaxformers.text.tools import Schema


@dataclasses.dataclass
class Parts:
    """Of a reply, or what it has gained."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)


class Expected(NamedTuple):
    """What a reply may hold."""

    fields: Sequence[Field]
    tools: Mapping[str, Schema]
    """The parameters of each, by its name."""
    begun: str = ""
    """What the prompt has written of the reply."""
    controls: Collection[str] = ()
    """These count in a mark only as tokens, and not where a reply spells them out, as when it quotes."""
    is_constrained: bool = False
    """Then the text is a value, which runs to the end whatever marks it holds."""
    most_calls: int = 2**30


@dataclasses.dataclass
class _Region:
    field: Field | None
    start: int
    """Of the mark that opened it."""
    body: int
    captured: Mapping[str, str] = dataclasses.field(default_factory=dict)
    has_words: bool = False
    has_told: bool = False
    space: str = ""
    """Held back, since it goes if the region ends there."""


class Parser:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._text = expected, expected.begun
        self._fields = [field for field in expected.fields if field.role != "tool_calls" or expected.tools]
        self._outer = next((field for field in self._fields if field.open is None), None)
        self._region = _Region(self._outer, 0, 0)
        self._at = self._told = 0
        """Where the search for the next mark begins, and up to where the region's text has been given out."""
        self._end: int | None = None
        """Of the text, once it is whole. The end token lies after that."""
        self._tokens: set[int] = set()
        self._roles_told: set[str] = set()
        self._calls, self._is_value, self._gained = 0, False, Parts()

    def note_token(self, place: int) -> None:
        """A control token begins at this place of what was generated."""
        self._tokens.add(len(self._expected.begun) + place)

    def add(self, text: str) -> Parts:
        self._text += text
        self._scan(is_whole=False)
        gained, self._gained = self._gained, Parts()
        return gained

    def finish(self, text: str, end_token: str | None) -> Parts:
        """`end_token` is None if the reply was cut."""
        self._end = len(self._text) + len(text)
        self._text += text + (end_token or "")
        self._scan(is_whole=True)
        region, end = self._region, self._end
        if region.field is None or region.field.role != "tool_calls":
            self._tell_through(end)
        elif end_token is None or not self._take_calls(end, end, {}):
            self._gained.text += self._generated(region.start, end)
        return self._gained

    def _scan(self, is_whole: bool) -> None:
        while not self._is_value:
            match, opened, place = self._next_mark(is_whole)
            may_be_value = self._expected.is_constrained and self._region.field is self._outer
            if may_be_value and self._generated(self._told, place).strip():
                self._is_value = True
            elif match is None:
                self._at = max(place, self._at)
                return None if may_be_value else self._tell_through(place)
            elif not self._follow(match, opened):
                if match.start() == len(self._text):
                    return
                self._at = match.start() + 1
        self._tell_through(len(self._text))

    def _next_mark(self, is_whole: bool) -> tuple[regex.Match | None, Field | None, int]:
        """The first that is certain, with the field that it opens. Also up to where the text certainly holds none."""
        field, text = self._region.field, self._text
        marks = [(one.open, one) for one in self._fields if one.open and field is self._outer]
        closing = [(field.close, None)] if field and field.close else []
        found = [(match, opened) for mark, opened in (*marks, *closing) if (match := self._search(mark))]
        unsettled = len(text) + 1
        if not is_whole:
            edge = len(text) - text.endswith("\n")  # `$` also matches before a last line end.
            begun = (mark.unfinished.search(text, self._at, partial=True) for mark, _ in (*marks, *closing))
            at_edge = (match for match, _ in found if match.end() >= edge)
            unsettled = min([edge, *(match.start() for match in (*begun, *at_edge) if match)])
        match, opened = min(found, key=lambda one: (one[0].start(), -one[0].end()), default=(None, None))
        if match is None or match.start() >= unsettled:
            return None, None, min(unsettled, len(text))
        return match, opened, match.start()

    def _search(self, mark: Mark) -> regex.Match | None:
        match = mark.whole.search(self._text, self._at)
        while match and self._is_spelt_out(match):
            match = mark.whole.search(self._text, match.start() + 1)
        return match

    def _is_spelt_out(self, match: regex.Match) -> bool:
        last = len(self._text) if self._end is None else self._end
        places = (match.start() + at for token in self._expected.controls if (at := match[0].find(token)) >= 0)
        return any(len(self._expected.begun) <= place < last and place not in self._tokens for place in places)

    def _follow(self, match: regex.Match, opened: Field | None) -> bool:
        """False if it is no mark after all: it stands in an argument, or leads nowhere."""
        region = self._region
        captured = {name: text for name, text in match.groupdict().items() if text is not None}
        if opened is None and not match[0] and match.start() == region.start:
            return False
        if region.field is not None and region.field.role == "tool_calls":
            if not self._take_calls(match.start(), match.end(), captured):
                return False
        else:
            self._tell_through(match.start())
        start = match.end() if opened is None else match.start()
        self._region = _Region(opened or self._outer, start, match.end(), captured)
        self._at = self._told = match.end()
        return True

    def _take_calls(self, end: int, after: int, captured: Mapping[str, str]) -> bool:
        region, expected = self._region, self._expected
        assert region.field is not None
        calls = calls_in(self._text[region.body : end], region.field, {**region.captured, **captured}, expected.tools)
        if after > len(expected.begun):
            self._gained.tool_calls += calls[: max(expected.most_calls - self._calls, 0)]
            self._calls += len(calls)
        return bool(calls)

    def _tell_through(self, end: int) -> None:
        region, field = self._region, self._region.field
        if field is None or field.role == "tool_calls" or end <= self._told:
            return
        begun, text = self._text[self._told : min(end, len(self._expected.begun))], self._generated(self._told, end)
        self._told, region.has_words = end, region.has_words or bool(begun.strip())
        if field.parser_arguments.get("strip", True) and not self._is_value:
            spaced = region.space + text if region.has_words else text.lstrip()
            text = spaced.rstrip()
            region.space, region.has_words = spaced[len(text) :], region.has_words or bool(text)
        self._tell(field.role, text)

    def _tell(self, role: str, text: str) -> None:
        if not text:
            return
        region = self._region
        if role in self._roles_told and not region.has_told and not text[0].isspace():
            text = (region.field.settings if region.field else {}).get("join", "\n") + text
        region.has_told = True
        self._roles_told.add(role)
        setattr(self._gained, role, getattr(self._gained, role) + text)

    def _generated(self, start: int, end: int) -> str:
        return self._text[max(start, len(self._expected.begun)) : end if self._end is None else min(end, self._end)]
