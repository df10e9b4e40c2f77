"""From the text of a region to the calls that it makes. Nothing else passes for a call."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxformers.replies.response_template import Field
from jaxformers.replies.values import parse_value
from jaxformers.text.messages import ToolCall, plain
from jaxformers.text.tools import Schema

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_PYTHON_TYPES: dict[str, Any] = {"integer": int, "number": (int, float), "object": dict, "array": list}
_WORDS: dict[str, Any] = {
    "boolean": {"true": True, "1": True, "false": False, "0": False},
    "null": {"null": None, "none": None},
}


def calls_in(text: str, field: Field, captured: Mapping[str, str], tools: Mapping[str, Schema]) -> list[ToolCall]:
    """None at all, unless each is whole and names one of `tools`, which maps names to their parameters."""
    try:
        value, transform = parse_value(text, field.parser, field.parser_arguments), field.settings.get("transform")
        if field.settings.get("transform_each"):
            value = [_filled(transform, {**captured, **item}) for item in value]
        elif transform is not None:
            value = _filled(transform, {**captured, "content": value})
        calls = [_call(item, field, tools) for item in (value if isinstance(value, list) else [value])]
        # Python reads what no client could be sent: NaN, half a character, or any depth.
        json.dumps(plain(calls, "A call"), ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []
    return calls


def _filled(transform: Any, names: Mapping[str, Any]) -> Any:
    if isinstance(transform, dict):
        return {key: _filled(item, names) for key, item in transform.items()}
    if isinstance(transform, list):
        return [_filled(item, names) for item in transform]
    if not (isinstance(transform, str) and (placeholder := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = names
    for key in placeholder[1].split("."):
        value = value[key]
    return value


def _call(item: Any, field: Field, tools: Mapping[str, Schema]) -> ToolCall:
    function = item.get("function", item)
    name, arguments = function["name"], function.get("arguments", function.get("parameters"))
    if arguments is None and function.keys() <= {"name", "arguments", "id"} and not tools[name].get("required"):
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    parameters, typed = tools[name], {}
    for key, value in arguments.items():
        types = _types(parameters.get("properties", {}).get(key), parameters)
        # Where the form itself tells a text from a number, a text that the schema allows stays one.
        is_meant = field.parser in ("json", "python-call-list") and "string" in types
        typed[key] = value if is_meant or "value_parser_by" in field.parser_arguments else _as_type(value, types)
    return ToolCall(name, typed)


def _types(schema: Any, root: Schema) -> list[str]:
    if not isinstance(schema, dict):
        return []
    if str(schema.get("$ref")).startswith("#/$defs/"):
        schema = root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"), {})
    own = schema.get("type", [])
    members = [name for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ())) for name in _types(member, root)]
    return [*([own] if isinstance(own, str) else own), *members, *["null"] * bool(schema.get("nullable"))]


def _as_type(value: Any, types: list[str]) -> Any:
    """A text as the first of the schema's other types that it spells, if any."""
    if isinstance(value, list) and "array" not in types:
        return [_as_type(item, types) for item in value]
    if not isinstance(value, str):
        return value
    try:
        spelt = json.loads(value)
    except ValueError:
        spelt = None
    for name in types:
        if value.strip().lower() in _WORDS.get(name, ()):
            return _WORDS[name][value.strip().lower()]
        if name == "integer" and isinstance(spelt, float) and spelt.is_integer():
            return int(spelt)
        if isinstance(spelt, _PYTHON_TYPES.get(name, ())) and not isinstance(spelt, bool):
            return spelt
    return value
