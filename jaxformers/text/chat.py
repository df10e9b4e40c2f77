"""A checkpoint's chat template: from messages to text."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import CheckpointError, InputError

Messages = Sequence[Mapping[str, Any]]
"""A conversation, such as `[{"role": "user", "content": "Hi"}]`."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Unicode keeps this character for a program's own use, so no text should hold it.
_MARK = "\ufdd0"


class Replies(NamedTuple):
    """A conversation as a model reads it, and the slices of it that the assistant wrote."""

    text: str
    spans: list[tuple[int, int]]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def ends_in_reply(messages: Messages) -> bool:
    """Whether the last message is a text that the assistant has begun."""
    last = messages[-1]
    return isinstance(last, Mapping) and last.get("role") == "assistant" and not last.get("tool_calls")


@dataclass(frozen=True)
class ChatTemplate:
    """Its methods take messages from `checked_messages`."""

    stored: Any
    """As the checkpoint has it: a text, a list of named texts, or None."""
    special_tokens: Mapping[str, str]
    """Under the names that a template knows them by, such as `bos_token`."""
    control_tokens: Sequence[str]
    """Those that the checkpoint lists, beside its special tokens."""

    def render(self, messages: Messages, add_generation_prompt: bool, mark: str = "") -> str:
        """`mark` is written on each side of what the template tags as the assistant's."""
        from jaxformers.text.sandbox import MARK_VARIABLE, compile_template  # Only chats pay for importing jinja2.

        template = compile_template(self.source())
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt, MARK_VARIABLE: mark}
        try:
            return template.render(**self.special_tokens, **variables, tools=None, documents=None)
        except Exception as error:  # A template is a program, and can fail as any program can.
            raise InputError(f"The checkpoint's chat template does not take these messages: {error}") from None

    def split_at_final_message(self, messages: Messages) -> tuple[str, str]:
        """The conversation up to the end of the last message's text, and what the template closes it with."""
        # The space after the mark shows whether the template trims a message.
        marked = _with_ending(messages[-1], _MARK + " ")
        begun, mark, closing = self.render([*messages[:-1], marked], False).rpartition(_MARK)
        if not mark:
            raise InputError("The chat template leaves the last message out, so it cannot be continued.")
        return (begun, closing[1:]) if closing.startswith(" ") else (begun.rstrip(), closing)

    def replies(self, messages: Messages, end_tokens: tuple[str, ...]) -> list[Replies]:
        """One text, or several if the template rewrites a turn once another follows it, as some drop its reasoning.

        Without the template's own tags, a reply is what its message adds to the prompt for it, less any spaces after
        one of `end_tokens`.
        """
        text, pieces = self.render(messages, False), self.render(messages, False, _MARK).split(_MARK)
        if len(pieces) > 1 and "".join(pieces) == text:
            edges = list(itertools.accumulate(map(len, pieces)))
            return [Replies(text, list(zip(edges[:-1:2], edges[1::2], strict=True)))]

        found: list[Replies] = []
        for index in range(len(messages) - 1, 0, -1):
            if messages[index]["role"] != "assistant":
                continue
            prompt, text = self.render(messages[:index], True), self.render(messages[: index + 1], False)
            if not text.startswith(prompt.rstrip(" ")):  # A space may be written with the prompt, or with the reply.
                raise InputError(
                    f"The chat template writes message {index} without the prompt that asks for it, so the reply "
                    "cannot be found. Put {% generation %} and {% endgeneration %} around it in the template."
                )
            if text.rstrip().endswith(end_tokens):
                text = text.rstrip()
            if not (found and found[0].text.startswith(text)):
                found.insert(0, Replies(text, []))
            found[0].spans.insert(0, (len(prompt) if text.startswith(prompt) else len(prompt.rstrip(" ")), len(text)))
        return found

    def source(self) -> str:
        source = self.stored
        if isinstance(source, list):
            source = {one.get("name"): one.get("template") for one in source if isinstance(one, dict)}
        if isinstance(source, dict):
            if "default" not in source:
                raise CheckpointError(f"The checkpoint has the chat templates {list(source)}, but no 'default'.")
            source = source["default"]
        if isinstance(source, bytes):
            source = source.decode()
        if not isinstance(source, str):
            raise InputError("This checkpoint has no chat template, so it takes no messages. Give it plain text.")
        return source


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """A copy that holds only JSON's types, so that a template reaches no method of a caller's object."""
    if not is_conversation(messages):
        raise InputError(f'Expected messages such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')
    result = []
    for index, message in enumerate(messages):
        given = message.items() if isinstance(message, Mapping) else ()
        fields = _plain({key: value for key, value in given if value is not None})
        has_content = isinstance(fields.get("content"), str | list) or "tool_calls" in fields
        if not isinstance(fields.get("role"), str) or not has_content:
            raise InputError(f'Message {index} needs a "role" and a "content", both text, but is {message!r:.80}.')
        # Templates know a model's reasoning under one name or another.
        if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        result.append(fields)
    return result


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if hasattr(value, "model_dump"):  # pydantic's models, such as the tool calls from OpenAI's client.
        return _plain(value.model_dump())
    return str.__str__(value if isinstance(value, str) else str(value))


def _with_ending(message: Mapping[str, Any], ending: str) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + ending}
    parts = list(content or ())
    if not (parts and isinstance(parts[-1], dict) and isinstance(parts[-1].get("text"), str)):
        raise InputError("The last message does not end in text, so it cannot be continued.")
    parts[-1] = parts[-1] | {"text": parts[-1]["text"] + ending}
    return {**message, "content": parts}
