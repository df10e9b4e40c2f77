"""A checkpoint's chat template: from messages to text."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxformers.errors import CheckpointError, InputError
from jaxformers.text.messages import Messages, are_parts, plain, text_of
from jaxformers.text.tools import checked_tools

# Unicode keeps this character for a program's own use, so no text should hold it.
_MARK = "\ufdd0"
# Arguments of transformers' method, which a template would pass over in silence.
_NOT_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}
_NOT_VARIABLES |= {
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "padding",
    "truncation",
    "max_length",
}
_ASKED: dict[str, Any] = {"role": "user", "content": "Hi"}


class Replies(NamedTuple):
    """A conversation as a model reads it, and the slices of it that the assistant wrote."""

    text: str
    spans: list[tuple[int, int]]


def template_variables(tools: Any, given: Any) -> dict[str, Any]:
    """What one call tells a template beside its messages."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(
            f'A template\'s variables come as a dict, such as {{"enable_thinking": False}}, not {given!r:.60}.'
        )
    for name, value in given.items():
        if (name in _NOT_VARIABLES or name.startswith("_")) and not (name == "tokenize" and value is False):
            raise InputError(f"{name!r:.60} is no variable of a chat template. Leave it out.")
    return plain(given, "A template's variable") | {"tools": checked_tools(tools) or None}


@dataclass(frozen=True)
class ChatTemplate:
    """Its methods take messages from `checked_messages`."""

    stored: Any
    """As the checkpoint has it: a text, several with their names, or None."""
    special_tokens: Mapping[str, str]
    """Under the names that a template knows them by, such as `bos_token`."""
    control_tokens: Sequence[str]
    """Those that the checkpoint lists, beside its special tokens."""
    response_template: Any = None
    """How the checkpoint says that its replies are parsed."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """One call's, from `template_variables`."""

    def given(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        return dataclasses.replace(self, variables=variables)

    def render(self, messages: Messages, add_generation_prompt: bool, mark: str = "") -> str:
        """`mark` is written on each side of what the template tags as the assistant's."""
        from jaxformers.text.sandbox import MARK_VARIABLE, compile_template  # Only chats pay for importing jinja2.

        template = compile_template(self.source())
        variables = {**self.special_tokens, "tools": None, "documents": None, **self.variables, MARK_VARIABLE: mark}
        try:
            return template.render(variables, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template is a program, and can fail as any program can.
            raise InputError(f"The checkpoint's chat template does not take these messages: {error}") from None

    def with_parts_joined(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Many templates take only a text. Given parts, they fail, print the list, or leave the message empty."""
        reads_parts = functools.cache(self._reads_parts)
        return [
            one | {"content": text_of(one["content"])}
            if are_parts(one.get("content")) and not reads_parts(one["role"])
            else one
            for one in messages
        ]

    def _reads_parts(self, role: str) -> bool:
        probe: dict[str, Any] = {
            "role": role,
            "content": [{"type": "text", "text": f"{_MARK}read", "unread": "printed whole"}],
        }
        text = self.try_render({"user": [probe], "system": [probe, _ASKED]}.get(role, [_ASKED, probe]))
        return f"{_MARK}read" in text and "printed whole" not in text

    def try_render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """Nothing, if the template refuses them."""
        try:
            return self.render(messages, add_generation_prompt)
        except InputError:
            return ""

    def refuse_to_drop_tools(self, messages: Messages) -> None:
        """A template passes over whatever it has no place for."""
        calls = any(message.get("tool_calls") for message in messages)
        if not (calls or self.variables.get("tools")):
            return
        text = self.render(messages, False)
        if self.variables.get("tools") and text == self.given({**self.variables, "tools": None}).try_render(messages):
            raise InputError(
                "This checkpoint's chat template has no place for tools, so the model would never see them. "
                "Leave the tools out, or choose a model that was trained to call them."
            )
        without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
        if calls and text == self.try_render(without):
            raise InputError(
                "This checkpoint's chat template has no place for a message's tool_calls, so the model would never "
                "see them. Write them in that message's content."
            )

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

    def sources(self) -> str:
        """Those for calls without tools and with them, to search for what the template may write."""
        return "".join(self.given({"tools": tools}).source() for tools in (False, True))

    def source(self) -> str:
        source = self.stored
        if isinstance(source, list):
            source = {one.get("name"): one.get("template") for one in source if isinstance(one, dict)}
        if isinstance(source, dict):
            if "default" not in source:
                raise CheckpointError(f"The checkpoint has the chat templates {list(source)}, but no 'default'.")
            source = source["tool_use" if self.variables.get("tools") and "tool_use" in source else "default"]
        if isinstance(source, bytes):
            source = source.decode()
        if not isinstance(source, str):
            raise InputError("This checkpoint has no chat template, so it takes no messages. Give it plain text.")
        return source


def _with_ending(message: Mapping[str, Any], ending: str) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + ending}
    parts = list(content or ())
    if not (parts and isinstance(parts[-1], dict) and isinstance(parts[-1].get("text"), str)):
        raise InputError("The last message does not end in text, so it cannot be continued.")
    parts[-1] = parts[-1] | {"text": parts[-1]["text"] + ending}
    return {**message, "content": parts}
