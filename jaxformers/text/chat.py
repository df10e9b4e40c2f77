"""A checkpoint's chat template, rendered in jinja2's sandbox with the helpers that transformers gives it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxformers.errors import CheckpointError, InputError

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]
"""A conversation, such as `[{"role": "user", "content": "Hi"}]`."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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

    def render(self, messages: Messages, add_generation_prompt: bool) -> str:
        template = _compile(self._default_source())
        variables = {"messages": _checked(messages), "add_generation_prompt": add_generation_prompt}
        try:
            return template.render(**self.special_tokens, **variables, tools=None, documents=None)
        except Exception as error:  # A template is a program, and can fail as any program can.
            raise InputError(f"The checkpoint's chat template does not take these messages: {error}") from None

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
        """Marks the assistant's words, for training. It changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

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
