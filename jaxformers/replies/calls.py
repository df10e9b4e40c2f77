"""From the text of a region to the calls that it makes. Nothing else passes for a call."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxformers.replies.arguments import alternatives, as_typed, parameters_of
from jaxformers.replies.response_template import Field
from jaxformers.replies.values import parse_value
from jaxformers.text.messages import ToolCall, plain
from jaxformers.text.tools import Schema

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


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
    root, is_bare = tools[name], field.parser not in ("json", "python-call-list")
    parameters = parameters_of(root)
    if arguments is None and function.keys() <= {"name", "arguments", "id"} and not parameters.get("required"):
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if is_bare and not arguments and parameters.get("required"):
        raise ValueError("No argument could be read.")
    if "value_parser_by" in field.parser_arguments:  # The model itself has said how each value is read.
        return ToolCall(name, dict(arguments))
    properties = parameters.get("properties") or {}
    return ToolCall(
        name,
        {key: as_typed(value, alternatives(properties.get(key), root), is_bare) for key, value in arguments.items()},
    )
