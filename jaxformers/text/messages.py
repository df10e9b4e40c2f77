"""What a chat template is given. It holds only JSON's types, so a template reaches no method of a caller's object."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxformers.errors import InputError

Messages = Sequence[Mapping[str, Any]]
"""A conversation, such as `[{"role": "user", "content": "Hi"}]`."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MOST_DEPTH = 64


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool. A message of the assistant takes a list of these as its `tool_calls`.

    >>> jf.ToolCall("weather", {"city": "Oslo"}).arguments
    {'city': 'Oslo'}
    """

    name: str
    arguments: dict[str, Any]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def ends_in_reply(messages: Messages) -> bool:
    """Whether the last message is a text that the assistant has begun."""
    last = messages[-1]
    return isinstance(last, Mapping) and last.get("role") == "assistant" and not last.get("tool_calls")


def are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def text_of(content: Any) -> str:
    """Of a checked message."""
    return "\n".join(part["text"] for part in content) if are_parts(content) else str(content or "")


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not is_conversation(messages):
        raise InputError(f'Expected messages such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')
    result = []
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        given = dict(message) if isinstance(message, Mapping) else {}
        calls = given.get("tool_calls")
        if calls and isinstance(calls, list | tuple) and all(isinstance(call, ToolCall) for call in calls):
            unanswered = [f"c{index:05}{number:03}" for number in range(len(calls))]  # Mistral wants nine characters.
            given["tool_calls"] = [
                {"id": id, "type": "function", "function": call} for id, call in zip(unanswered, calls, strict=True)
            ]
            given["content"] = given.get("content") or ""
        elif isinstance(calls, list | tuple) and not calls:
            del given["tool_calls"]  # Templates take the bare key for a call.
        elif given.get("role") == "tool" and unanswered:
            given.setdefault("tool_call_id", unanswered.pop(0))
        fields = plain({key: value for key, value in given.items() if value is not None}, f"Message {index}")
        has_content = isinstance(fields.get("content"), str | list) or "tool_calls" in fields
        if not isinstance(fields.get("role"), str) or not has_content:
            raise InputError(f'Message {index} needs a "role" and a "content", both text, but is {message!r:.80}.')
        _check_parts(fields.get("content"), index)
        _decode_arguments(fields.get("tool_calls"), index)
        # Templates know a model's reasoning under one name or another.
        if reasoning := [fields[key] for key in REASONING_KEYS if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        result.append(fields)
    return result


def plain(value: Any, name: str, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise InputError(f"{name} nests deeper than the limit of {MOST_DEPTH} levels. Flatten it.")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key, name): plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, name, depth + 1) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item(), name)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value), name, depth)
    if hasattr(value, "model_dump"):  # pydantic's models, such as the tool calls from OpenAI's client.
        return plain(value.model_dump(), name, depth)
    return str.__str__(value if isinstance(value, str) else str(value))


def _check_parts(content: Any, index: int) -> None:
    for part in content if are_parts(content) else ():
        if part["type"] != "text" or not isinstance(part.get("text"), str):
            raise InputError(
                f'Message {index} has a part of the type {part["type"]!r:.40}. Give {{"type": "text", "text": "..."}}.'
            )


def _decode_arguments(calls: Any, index: int) -> None:
    """OpenAI's clients hold arguments as a JSON text, which a template would encode once more."""
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(text := function.get("arguments"), str)):
            continue
        try:
            arguments = json.loads(text.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError(f"Message {index} has a tool call whose arguments are no JSON object: {text!r:.60}.")
        function["arguments"] = plain(arguments, f"Message {index}")
