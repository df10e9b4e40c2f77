"""The grammar of arguments that each have a tag, as Qwen3.5 writes them. A text stands bare, and the rest is JSON."""

import json
from typing import Any

import llguidance

from jaxformers.constraints.lark import Lark, quoted
from jaxformers.constraints.schemas import MOST_BYTES
from jaxformers.constraints.vocabulary import refusal
from jaxformers.errors import InputError
from jaxformers.replies.arguments import ANNOTATIONS, alternatives, is_text, parameters_of
from jaxformers.text.tools import Schema

_END = "</parameter>"


def tags_rule(lark: Lark, tool: str, root: Schema) -> str:
    # What follows takes the schema apart, and may assume that it is sound.
    has_fault, faults = llguidance.LLMatcher.validate_grammar_with_warnings(
        json.dumps({"grammars": [{"json_schema": root}]})
    )
    if has_fault:
        raise refusal(f"The tool {tool}", faults[0])
    parameters = parameters_of(root)
    _refuse_others(tool, parameters, {"type", "properties", "required", "additionalProperties"})
    required = parameters.get("required", [])
    if "properties" not in parameters and not required:
        return lark.rule(f'("<parameter=" /[^>\\n]+/ ">\\n" {lark.through(_END)} "\\n")*')
    properties = {key: {} for key in required} | parameters.get("properties", {})
    allowed = {key: alternatives(schema, root) for key, schema in properties.items() if schema is not False}
    # Each value with a reference takes a copy of the whole schema along.
    if (
        sum('"$ref"' in json.dumps(one) for own in allowed.values() for one in own) * len(json.dumps(root))
        > 5 * MOST_BYTES
    ):
        raise InputError(
            f"The tool {tool} has too many arguments with a $ref for this model's form of calls. Simplify it."
        )
    tags = []
    for key, own in allowed.items():
        values = " | ".join(_value(lark, tool, one, root) for one in own)
        tag = quoted(f"<parameter={key}>\n") + f' ({values}) "\\n"'
        tags.append(tag if key in required else f"({tag})?")
    return " ".join(tags)


def _value(lark: Lark, tool: str, schema: Schema, root: Schema) -> str:
    """With its closing tag."""
    if "enum" in schema:
        texts = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in schema["enum"])
        return " | ".join(quoted(f"{text}\n{_END}") for text in texts)
    if is_text(schema):
        _refuse_others(tool, schema, {"type"})
        return lark.through(_END)
    if '"$ref"' in json.dumps(schema):
        schema = _moved(schema) | {"$defs": {"root": _moved(root)}}
    return lark.part({"json_schema": schema | {"x-guidance": root["x-guidance"]}}) + " " + quoted(f"\n{_END}")


def _moved(value: Any) -> Any:
    """With references for a root that lies under `$defs`."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item) for key, item in value.items() if not (key == "$id" and isinstance(item, str))}
    if str(moved.get("$ref")).startswith("#"):
        moved["$ref"] = "#/$defs/root" + moved["$ref"][1:]
    return moved


def _refuse_others(tool: str, schema: Schema, followed: set[str]) -> None:
    if others := schema.keys() - followed - ANNOTATIONS:
        raise InputError(
            f"{min(others)} in the tool {tool} cannot be enforced in this model's form of calls. Remove it."
        )
