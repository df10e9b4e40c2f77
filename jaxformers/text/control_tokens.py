"""Telling the control tokens that a chat template writes from those that a message only spells out.

Before a template sees the messages, each character that could begin a control token is swapped for a stand-in. Any
control token in its result is then its own, even where it joins texts or cuts words out of them.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from jaxformers.errors import InputError
from jaxformers.text.messages import Messages

# Rare Han characters. They print, have no case and are no space, so a template's filters leave them alone.
_STAND_INS = range(0x20000, 0x2A6D0)
# A model writes these itself, and templates look for them in its replies. They open no turn.
_REASONING_TAGS = re.compile("(</?think>)")


class ChatText(str):
    """A conversation's text, with the places where encoding must break off so that a message's words stay text."""

    cuts: tuple[int, ...] = ()


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted(tokens, key=len, reverse=True)
        self._whole = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")

    def found_in(self, text: str) -> list[str]:
        return self._whole.findall(text)

    def starts_in(self, text: str) -> set[int]:
        """Of every token, also one that overlaps another."""
        return {found.start() for found in re.finditer(f"(?={self._whole.pattern})", text)}

    def first_in(self, text: str) -> str | None:
        """The token that `text` begins with, if any."""
        found = self._whole.match(text)
        return found[0] if found else None


class Disguise:
    """The stand-ins for one conversation. Each takes the place of one character, so places in a text stay the same."""

    def __init__(self, controls: ControlTokens, taken: Collection[str]) -> None:
        """`taken` are the characters that the messages and the template hold."""
        firsts = sorted({token[0] for token in controls.tokens})
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        self._controls, self._stand_ins = controls, dict(zip(firsts, free, strict=False))
        if len(self._stand_ins) < len(firsts):
            raise InputError("The conversation holds tens of thousands of different characters. Shorten it.")
        # A letter is swapped only in a whole token, or the template would not know a role or a key.
        worded = [token for token in controls.tokens if token[0].isalnum()]
        marks = [first for first in firsts if not first.isalnum()]
        self._risky = re.compile("|".join(map(re.escape, [*worded, *marks])) or "(?!)")

    def hide(self, messages: Messages) -> list[dict[str, Any]]:
        return [self.hidden(message, is_reply=message["role"] == "assistant") for message in messages]

    def unescaped(self, text: str) -> str:
        """A template's `tojson` may have written the stand-ins in ASCII."""
        for stand_in in self._stand_ins.values():
            text = text.replace(json.dumps(stand_in)[1:-1], stand_in)
        return text

    def reveal(self, hidden: str) -> str:
        """The true text. It is a `ChatText` if a message spells a control token."""
        text = hidden
        for first, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, first)
        spelt = () if text == hidden else self._controls.starts_in(text) - self._controls.starts_in(hidden)
        if not spelt:
            return text
        marked = ChatText(text)
        marked.cuts = tuple(sorted(start + 1 for start in spelt))
        return marked

    def hidden(self, value: Any, is_reply: bool = False) -> Any:
        if isinstance(value, dict):
            return {self.hidden(key, is_reply): self.hidden(item, is_reply) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hidden(item, is_reply) for item in value]
        if not isinstance(value, str):
            return value
        parts = _REASONING_TAGS.split(value) if is_reply else [value]
        parts[::2] = [self._risky.sub(self._swap, part) for part in parts[::2]]
        return "".join(parts)

    def _swap(self, found: re.Match[str]) -> str:
        return self._stand_ins[found[0][0]] + found[0][1:]
