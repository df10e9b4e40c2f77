"""transformers' `response_template`: the regions of a reply, and the marks that open and close each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import regex

from jaxformers.errors import CheckpointError
from jaxformers.replies.values import PARSERS
from jaxformers.text.messages import REASONING_KEYS

Role = Literal["text", "reasoning", "tool_calls"]

_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args"}
_FIELD_KEYS |= {"repeats", "join", "optional", "transform", "transform_each"}


class Mark(NamedTuple):
    whole: regex.Pattern
    unfinished: regex.Pattern
    """It never matches whole. So its partial match is the first place at which more text could change `whole`'s."""


@dataclass(frozen=True, eq=False)
class Field:
    role: Role
    open: Mark | None
    """None for the field that takes whatever lies outside the others."""
    close: Mark | None
    settings: Mapping[str, Any]

    @property
    def parser(self) -> str:
        return self.settings.get("content", "text")

    @property
    def parser_arguments(self) -> Mapping[str, Any]:
        return self.settings.get("content_args") or {}


class ResponseTemplate(NamedTuple):
    fields: list[Field]
    start: Mark | None
    """The last of these in a prompt is where the reply begins."""


def read_template(given: Any) -> ResponseTemplate:
    try:
        _check_keys(given, _KEYS)
        if given.get("version", 1) != 1:
            raise ValueError(f"version={given['version']!r:.40} is not supported")
        fields = [_field(name, settings) for name, settings in given["fields"].items()]
        if sum(field.open is None for field in fields) > 1:
            raise ValueError("only one field may go without open or open_pattern")
        return ResponseTemplate(fields, _mark(given, "start_anchor"))
    except (ValueError, TypeError, KeyError, AttributeError, regex.error) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The response_template in tokenizer_config.json cannot be used: {reason}.") from None


def _check_keys(given: Mapping[str, Any], known: set[str]) -> None:
    if unknown := given.keys() - known:
        raise ValueError(f"the key {min(unknown)!r} is not supported")


def _field(name: str, settings: Mapping[str, Any]) -> Field:
    """A field of another name counts as text, so that nothing is lost."""
    _check_keys(settings, _FIELD_KEYS)
    role: Role = "reasoning" if name in REASONING_KEYS else "tool_calls" if name == "tool_calls" else "text"
    field = Field(role, _mark(settings, "open"), _mark(settings, "close"), settings)
    if field.parser not in PARSERS:
        raise ValueError(f"content={field.parser!r:.40} is not supported")
    if field.parser == "xml-inline" and "key" not in regex.compile(field.parser_arguments["tag_pattern"]).groupindex:
        raise ValueError("tag_pattern has no group named key")
    return field


def _mark(settings: Mapping[str, Any], key: str) -> Mark | None:
    pattern = settings.get(f"{key}_pattern")
    if key in settings:
        texts = [settings[key]] if isinstance(settings[key], str) else settings[key]
        if not (texts and all(texts)):
            raise ValueError(f"{key} is empty")
        pattern = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
    if pattern is None:
        return None
    return Mark(regex.compile(pattern, regex.DOTALL), regex.compile(f"(?:{pattern})(*FAIL)", regex.DOTALL))
