"""One choice of a completion or a chat, in OpenAI's form: whole, or a piece at a time."""

import codecs
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.replies.parser import Parts
from jaxformers.serving.structure import arguments_of, new_call_id
from jaxformers.text.tokenizer import Tokenizer, codec_of

# JSON has no infinity, so OpenAI writes this for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0

Logprobs = Sequence[TokenLogprob] | None


class Echo(NamedTuple):
    """A prompt, as it goes before its completion."""

    text: str
    ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    """Of each id after the first."""


class ChatChoice:
    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        self._index, self._spelling = index, codec_of(tokenizer).spelling
        self._has_begun, self._calls = False, itertools.count()

    def whole(self, parts: Parts, logprobs: Logprobs, finish_reason: str | None) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", **_fields(parts)}
        if parts.tool_calls and not parts.text:
            message["content"] = None
        return self._form({"message": message}, logprobs, finish_reason)

    def chunks(self, parts: Parts, logprobs: Logprobs, finish_reason: str | None) -> Iterator[dict[str, Any]]:
        # The role comes alone, since OpenAI's client counts the logprobs of a stream's first chunk twice.
        if not self._has_begun:
            self._has_begun = True
            yield self._form({"delta": {"role": "assistant", "content": ""}}, None, None)
        delta = _fields(parts)
        for call in delta.get("tool_calls", ()):
            call["index"] = next(self._calls)
        yield self._form({"delta": delta}, logprobs, finish_reason)

    def _form(self, message: dict[str, Any], logprobs: Logprobs, finish_reason: str | None) -> dict[str, Any]:
        return {
            "index": self._index,
            **message,
            "logprobs": None if logprobs is None else {"content": list(map(self._with_rivals, logprobs))},
            "finish_reason": finish_reason,
        }

    def _with_rivals(self, token: TokenLogprob) -> dict[str, Any]:
        rivals = [self._entry(*rival) for rival in token.top.items()]
        return self._entry(token.token_id, token.logprob) | {"top_logprobs": rivals}

    def _entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        spelt = self._spelling(token_id)
        return {"token": _token_name(spelt), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelt)}


def _fields(parts: Parts) -> dict[str, Any]:
    calls = [
        {"id": new_call_id(), "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
        for call in parts.tool_calls
    ]
    others = {"reasoning_content": parts.reasoning, "tool_calls": calls}
    return {"content": parts.text} | {name: value for name, value in others.items() if value}


class TextChoice:
    def __init__(self, index: int, tokenizer: Tokenizer, echo: Echo | None, offset: int) -> None:
        """`offset` is the prompt's length. OpenAI counts from the prompt's start, whether or not it is echoed."""
        self._index, self._spelling, self._echo, self._offset = index, codec_of(tokenizer).spelling, echo, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def chunks(self, parts: Parts, logprobs: Logprobs, finish_reason: str | None) -> Iterator[dict[str, Any]]:
        """A chunk has the form of a whole choice. Only the first has the echo."""
        yield self.whole(parts, logprobs, finish_reason)

    def whole(self, parts: Parts, logprobs: Logprobs, finish_reason: str | None) -> dict[str, Any]:
        echo, self._echo = self._echo or Echo(""), None
        table = None
        if logprobs is not None:
            scored = [*echo.logprobs, *logprobs]
            first = [None] if echo.ids else []  # Nothing comes before a prompt's first token, so it has no score.
            new_ids = [token.token_id for token in logprobs]
            table = {
                "tokens": [_token_name(self._spelling(token)) for token in (*echo.ids, *new_ids)],
                "token_logprobs": [*first, *(max(token.logprob, _LEAST_LOGPROB) for token in scored)],
                "top_logprobs": [*first, *map(self._rivals, scored)],
                "text_offset": [*self._echo_offsets(echo), *map(self._next_offset, new_ids)],
            }
        return {"index": self._index, "text": echo.text + parts.text, "logprobs": table, "finish_reason": finish_reason}

    def _rivals(self, token: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        rivals: dict[str, float] = {}
        for rival, logprob in (token.top | {token.token_id: token.logprob}).items():
            rivals.setdefault(_token_name(self._spelling(rival)), max(logprob, _LEAST_LOGPROB))
        return rivals

    def _next_offset(self, token_id: int) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(self._spelling(token_id)))
        return offset

    def _echo_offsets(self, echo: Echo) -> list[int]:
        decoder, offsets, at = codecs.getincrementaldecoder("utf-8")(errors="replace"), [], 0
        for token in echo.ids:
            offsets.append(at)
            spelt = decoder.decode(self._spelling(token))
            # A tokenizer may add a start token, or a space before the first word, that the text does not have.
            at += next((len(form) for form in (spelt, spelt.removeprefix(" ")) if echo.text.startswith(form, at)), 0)
        return offsets


def _token_name(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
