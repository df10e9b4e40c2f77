"""How a checkpoint's model writes its thinking and its calls. Its chat template shows which form that is."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import regex

from jaxformers.errors import InputError
from jaxformers.replies.parser import Expected
from jaxformers.replies.response_template import Field, ResponseTemplate, read_template
from jaxformers.text.chat_ids import ChatEncoder, common_length
from jaxformers.text.tools import Schema

Thought = Literal["ahead", "begun", "over"]
"""Where a reply stands with its thinking, when the prompt ends."""


class CallSyntax(NamedTuple):
    """The fixed texts around the names and arguments of a reply's calls."""

    trigger: str
    """What tells the first call from text. Without one, a reply is either a call or a text."""
    first: str
    after_name: str
    last: str
    between: str | None = None
    """From one call's arguments to the next one's name, if there may be several."""
    has_tags: bool = False
    """Whether each argument has a tag, where other forms have one JSON object."""


class _KnownForm(NamedTuple):
    signs: tuple[str, ...]
    """A template that holds all of these asks for this form."""
    field: dict[str, Any]
    """As in a `response_template`."""
    syntax: CallSyntax


_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
_QWEN_TAGS = _KnownForm(
    ("<tool_call>", "<function=", "<parameter="),
    _NAMED
    | {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>\s*",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
            "only_tags": True,
        },
    },
    CallSyntax(
        "<tool_call>",
        "\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        "</function>\n</tool_call>\n<tool_call>\n<function=",
        has_tags=True,
    ),
)
_QWEN = _KnownForm(
    ("<tool_call>", "arguments", "name"),
    {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", "content": "json"},
    CallSyntax(
        "<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
    ),
)
_MISTRAL = _KnownForm(
    ("[TOOL_CALLS]", "[ARGS]"),
    _NAMED
    | {
        "open_pattern": r"\s*\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
    },
    CallSyntax("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]"),
)
_MISTRAL_LIST = _KnownForm(
    ("[TOOL_CALLS]",),
    {"open_pattern": r"\s*\[TOOL_CALLS\]", "close_pattern": r"(?<=\}\s*\])\s*", "content": "json"},
    CallSyntax("[TOOL_CALLS]", '[{"name": "', '", "arguments": ', "}]", '}, {"name": "'),
)
_MISTRAL_SPACED_LIST = _MISTRAL_LIST._replace(
    signs=("[TOOL_CALLS] [",), syntax=_MISTRAL_LIST.syntax._replace(first=' [{"name": "')
)
_LLAMA = _KnownForm(
    ("<|start_header_id|>", '"parameters"'),
    {"open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?(?=\{)", "content": "json"},
    CallSyntax("", '{"name": "', '", "parameters": ', "}"),
)
_KNOWN = (_QWEN_TAGS, _QWEN, _MISTRAL, _MISTRAL_SPACED_LIST, _MISTRAL_LIST, _LLAMA)
_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_TEXT = {"content": {"content_args": {"strip": False}}}


class ReplyForm:
    def __init__(self, chats: ChatEncoder) -> None:
        self._chats = chats

    @functools.cached_property
    def _own(self) -> ResponseTemplate | None:
        stored = self._chats.template.response_template
        return read_template(stored) if stored else None

    @functools.cached_property
    def _known(self) -> _KnownForm | None:
        source = self._chats.template.sources()
        is_other = "<arg_key>" in source  # GLM's form has Qwen's outer tags.
        return next((form for form in _KNOWN if all(sign in source for sign in form.signs) and not is_other), None)

    @functools.cached_property
    def thinking(self) -> tuple[str, str] | None:
        """The marks around it."""
        source = self._chats.template.sources()
        for settings in (field.settings for field in self._own_fields("reasoning")):
            if isinstance(settings.get("open"), str) and isinstance(settings.get("close"), str):
                return settings["open"], settings["close"]
        source += str(self._chats.template.response_template)
        return next((marks for marks in _THINKING if any(mark in source for mark in marks)), None)

    @functools.cached_property
    def _call_fields(self) -> list[Field]:
        known = [] if self._known is None else read_template({"fields": {"tool_calls": self._known.field}}).fields
        return self._own_fields("tool_calls") or known

    def _own_fields(self, role: str) -> list[Field]:
        return [field for field in (self._own.fields if self._own else ()) if field.role == role]

    @functools.cached_property
    def syntax(self) -> CallSyntax | None:
        """For a grammar. A form that we do not know is read off the template, if its arguments are JSON."""
        if self._known is not None:
            return self._known.syntax
        function = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "c00000000", "type": "function", "function": {"name": "probe_tool", "arguments": {"a": 1}}}
        template = self._chats.template.given({"tools": [{"type": "function", "function": function}]})
        asked = [{"role": "user", "content": "Hi"}]
        prompt = template.try_render(asked, add_generation_prompt=True)
        whole = template.try_render([*asked, {"role": "assistant", "content": "", "tool_calls": [call]}])
        reply = whole[common_length(prompt, whole) :]
        reply = reply.rpartition(self.thinking[1])[2].lstrip() if self.thinking else reply
        ends = (token for token, id in self._chats.control_ids.items() if id == self._chats.end_of_reply)
        found = regex.fullmatch(
            r'(.*)probe_tool(.*)\{"a": ?1\}(.*)', reply.partition(next(ends, "\0"))[0], regex.DOTALL
        )
        if found is None:
            return None
        trigger = next((token for token in self._chats.control_ids if found[1].startswith(token)), found[1])
        return CallSyntax(trigger, found[1].removeprefix(trigger), found[2], found[3].rstrip())

    def refuse_unknown_calls(self) -> None:
        if not self._call_fields:
            raise InputError(
                "This checkpoint's chat template asks for tool calls in a form that is not Qwen's, Llama 3's or "
                "Mistral's, so they could not be read. Describe it as response_template in tokenizer_config.json."
            )

    def thought(self, prompt: str, continued: str) -> Thought:
        """`continued` is what the last message holds, if it goes on."""
        if self.thinking is None:
            return "over"
        opening, closing = (mark.strip() for mark in self.thinking)
        if prompt.rstrip().endswith(opening) or continued.rfind(opening) > continued.rfind(closing):
            return "begun"
        return "over" if continued or prompt.rstrip().endswith(closing) else "ahead"

    def is_plain(self, has_tools: bool) -> bool:
        return not (has_tools or self._own or self.thinking)

    def expected(self, prompt: str, thought: Thought, tools: Mapping[str, Schema], is_constrained: bool) -> Expected:
        controls = self._chats.control_ids
        if self._own is not None and not is_constrained:
            anchors = list(self._own.start.whole.finditer(prompt)) if self._own.start else []
            others = [field for field in self._own.fields if field.role != "tool_calls"]
            begun = prompt[anchors[-1].end() :] if anchors else ""
            return Expected([*others, *self._call_fields], tools, begun, controls)
        fields = [*_plain_fields(self.thinking if thought != "over" else None, is_constrained), *self._call_fields]
        begun = self.thinking[0] if self.thinking and thought == "begun" else ""
        return Expected(fields, tools, begun, controls, is_constrained)


@functools.cache
def _plain_fields(thinking: tuple[str, str] | None, is_constrained: bool) -> list[Field]:
    if thinking is None:
        return read_template({"fields": _TEXT}).fields
    opening, closing = map(regex.escape, thinking)
    gap = r"\n{0,2}" if is_constrained else r"\s*"  # A value may begin with a space.
    reasoning = {"open_pattern": rf"\A\s*{opening}", "close_pattern": closing + gap}
    return read_template({"fields": _TEXT | {"reasoning": reasoning}}).fields
