"""A checkpoint's chat template, rendered in jinja2's sandbox with the helpers that transformers gives it."""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxformers.errors import CheckpointError, InputError

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]
"""A conversation, such as `[{"role": "user", "content": "Hi"}]`."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Unicode keeps this character for a program's own use, so no text should hold it.
_MARK, _MARK_VARIABLE = "\ufdd0", "_generation_mark"


class Replies(NamedTuple):
    """A conversation as a model reads it, and the slices of it that the assistant wrote."""

    text: str
    spans: list[tuple[int, int]]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


@dataclass(frozen=True)
class ChatTemplate:
    source: Any
    """As the checkpoint has it: a text, a list of named texts, or None."""
    special_tokens: Mapping[str, str]
    """Under the names that a template knows them by, such as `bos_token`."""
    sanitizes: bool
    """Whether the checkpoint asks that special tokens in a message be split."""

    def render(self, messages: Messages, add_generation_prompt: bool, mark: str = "") -> str:
        """`mark` is written on each side of what the template tags as the assistant's."""
        template = _compile(self._default_source())
        variables = {
            "messages": _checked(messages),
            "add_generation_prompt": add_generation_prompt,
            _MARK_VARIABLE: mark,
        }
        try:
            return template.render(**self.special_tokens, **variables, tools=None, documents=None)
        except Exception as error:  # A template is a program, and can fail as any program can.
            raise InputError(f"The checkpoint's chat template does not take these messages: {error}") from None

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

    def _default_source(self) -> str:
        source = self.source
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


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not is_conversation(messages):
        raise InputError(f'Expected messages such as [{{"role": "user", "content": "Hi"}}], not {messages!r:.60}.')
    result = []
    for index, message in enumerate(messages):
        given = message.items() if isinstance(message, Mapping) else ()
        fields = {key: value for key, value in given if value is not None}
        has_content = isinstance(fields.get("content"), str | list) or "tool_calls" in fields
        if not isinstance(fields.get("role"), str) or not has_content:
            raise InputError(f'Message {index} needs a "role" and a "content", both text, but is {message!r:.80}.')
        # Templates know a model's reasoning under one name or another.
        if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        result.append(fields)
    return result


@functools.lru_cache(8)
def _compile(source: str) -> "jinja2.Template":
    import jinja2.ext  # Only chats pay for this import.
    import jinja2.sandbox

    class GenerationTag(jinja2.ext.Extension):
        """Marks the assistant's words, for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            opening, closing = (jinja2.nodes.Output([jinja2.nodes.Name(_MARK_VARIABLE, "load")]) for _ in range(2))
            return jinja2.nodes.Scope([opening, *body, closing])

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(f"The chat template cannot be read, at line {error.lineno}: {error.message}") from None


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """jinja2's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> None:
    raise ValueError(reason)
