"""What a call asks of a text, as a grammar: perhaps some thinking, and then a value or calls of tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llguidance

from jaxformers.constraints.schemas import MOST_BYTES, MOST_NODES, check_size, checked_schemas
from jaxformers.errors import InputError
from jaxformers.replies.forms import CallSyntax, Thought
from jaxformers.text.tools import Schema

KINDS = ("json_schema", "regex", "choices", "grammar")
Part = dict[str, Any]
"""One entry of llguidance's list of grammars."""

_ANY, _TAG_END = "/(?s:.*)/", "\n</parameter>\n"
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "nullable", "x-guidance", "$schema", "$defs"}


class Calls(NamedTuple):
    syntax: CallSyntax
    tools: Mapping[str, Schema]
    """The parameters of each that may be called, from `checked_schemas`."""
    is_required: bool
    is_parallel: bool


def value_grammar(kind: str, given: Any) -> Part:
    if kind == "json_schema":
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        if not isinstance(schema, Mapping):
            raise InputError(f"json_schema must be a dict or a pydantic class, not {given!r:.60}.")
        return {"json_schema": checked_schemas([schema], kind)[0]}
    if kind == "choices":
        if isinstance(given, str) or not (
            isinstance(given, Sequence) and given and all(isinstance(one, str) for one in given)
        ):
            raise InputError(f"choices must be a list of texts, not {given!r:.60}.")
        check_size(kind, "|".join(given), MOST_BYTES)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, given))}"}
    if not isinstance(given, str):
        raise InputError(f"{kind} must be a text, not {given!r:.60}.")
    check_size(kind, given)
    if kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(given, 'd')}/"}
    if (count := sum(map(given.count, ":([{"))) > MOST_NODES:
        raise InputError(f"grammar has {count:,} rules and brackets, but the limit is {MOST_NODES:,}. Simplify it.")
    return {"lark_grammar": given}


def reply_grammar(
    value: Part | None,
    calls: Calls | None,
    thinking: tuple[str, str] | None,
    thought: Thought,
    space: str,
    controls: Mapping[str, int],
) -> str:
    """`space` is what stands for a first space that the text will not show: nothing, `" "` or `" "?`."""
    lark = _Lark(controls)
    ways = [] if value is None or (calls and calls.is_required) else [lark.part(value)]
    is_free = calls is not None and not calls.is_required and value is None
    if calls is not None:
        rest, trigger = lark.calls(calls), calls.syntax.trigger
        if is_free:
            ways += [
                _ANY if trigger else r"/\s*([^\s{](?s:.*))?/",
                f"{lark.through(trigger) if trigger else ''} {rest}",
            ]
        else:
            ways.append(f"{lark.text(trigger)} {rest}")
    before = "" if is_free else space
    if thinking is not None and thought != "over" and not (is_free and thinking[1] not in controls):
        rest = lark.through(thinking[1]) + ("" if is_free else " /\\n{1,2}/?")
        before = rest if thought == "begun" else f"({lark.text(thinking[0])} {rest} | {before})"
    main = {"lark_grammar": "\n".join([f"start: {before} ({' | '.join(ways)})", *lark.rules])}
    return json.dumps({"grammars": [main, *lark.parts]})


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Lark:
    """Gives the pieces of a rule, and collects what they refer to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._control = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self.rules: list[str] = []
        self.parts: list[Part] = []

    def part(self, part: Part) -> str:
        self.parts.append(part | {"name": f"part{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def rule(self, body: str, attribute: str = "") -> str:
        self.rules.append(f"rule{len(self.rules)}{attribute}: {body}")
        return f"rule{len(self.rules) - 1}"

    def text(self, text: str) -> str:
        """No pattern matches a control token, so one is named by its id."""
        pieces = filter(None, self._control.split(text))
        return " ".join(f"<[{self._controls[one]}]>" if one in self._controls else _quoted(one) for one in pieces)

    def through(self, mark: str) -> str:
        """Any text, up to the first such mark and with it."""
        if self._control.search(mark):
            return f"{_ANY} {self.text(mark)}"
        return self.rule(f"{_ANY} {_quoted(mark)}", "[lazy]")

    def calls(self, calls: Calls) -> str:
        """All that follows the trigger."""
        syntax, ways = calls.syntax, []
        for name, schema in calls.tools.items():
            arguments = self._tags(name, schema) if syntax.has_tags else self.part({"json_schema": schema})
            ways.append(f"{self.text(name + syntax.after_name)} {arguments}")
        call, last = self.rule(" | ".join(ways)), self.text(syntax.last)
        more = f"({self.text(syntax.between)} {call})*" if calls.is_parallel and syntax.between else ""
        return f"{self.text(syntax.first)} {call} {more} {last}"

    def _tags(self, tool: str, schema: Schema) -> str:
        _refuse_others(tool, schema, {"properties", "required", "additionalProperties"})
        shared: Schema = {key: schema[key] for key in ("$defs", "x-guidance") if key in schema}
        required = schema.get("required") or []
        if "properties" not in schema and not required:
            return self.rule(f'("<parameter=" /[^>\\n]+/ ">\\n" {self.through(_TAG_END)})*')
        tags = []
        for key, own in ({key: {} for key in required} | schema.get("properties", {})).items():
            tag = _quoted(f"<parameter={key}>\n") + " " + self._tag_value(tool, own, shared)
            tags.append(tag if key in required else f"({tag})?")
        return " ".join(tags)

    def _tag_value(self, tool: str, schema: Any, shared: Schema) -> str:
        """A text stands bare, and any other value is JSON."""
        schema = schema if isinstance(schema, dict) else {}
        if list(schema.keys() - _ANNOTATIONS) == ["$ref"]:
            schema = shared.get("$defs", {}).get(str(schema["$ref"]).removeprefix("#/$defs/"), schema)
        if list(schema.keys() - _ANNOTATIONS) == ["anyOf"]:
            return f"({' | '.join(self._tag_value(tool, member, shared) for member in schema['anyOf'])})"
        if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
            texts = (one if isinstance(one, str) else json.dumps(one) for one in listed)
            return f"({' | '.join(_quoted(text + _TAG_END) for text in texts)})"
        if "string" not in schema.get("type", "string" if schema.keys() <= _ANNOTATIONS else ""):
            return f"{self.part({'json_schema': schema | shared})} {_quoted(_TAG_END)}"
        _refuse_others(tool, schema, set())
        return self.through(_TAG_END)


def _refuse_others(tool: str, schema: Schema, followed: set[str]) -> None:
    if others := schema.keys() - followed - _ANNOTATIONS:
        raise InputError(
            f"{min(others)} in the tool {tool} cannot be enforced in this model's form of calls. Remove it."
        )
