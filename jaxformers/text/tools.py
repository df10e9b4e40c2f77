"""The tools that a model may call, as JSON schemas. A function gets the one that transformers writes for it."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from jaxformers.errors import InputError
from jaxformers.text.messages import plain

Schema = dict[str, Any]
Tool = Callable[..., Any] | Mapping[str, Any]

_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    types.NoneType: "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
_SECTION = re.compile(r"^\s*(Args|Returns|Raises):", re.MULTILINE)
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:\s*(\[.*\])\s*\)$", re.IGNORECASE)
# Forms of calls write a name between quotes, in a tag, or bare.
_NAME = re.compile(r"[\w.:/-]{1,256}")


def checked_tools(tools: Any) -> list[Schema]:
    if not isinstance(tools, list | tuple | None):
        raise InputError(f"tools must be a list of functions or schemas, not {tools!r:.60}.")
    schemas, names = [], set()
    for index, tool in enumerate(tools or ()):
        schema = _described(tool) if inspect.isroutine(tool) else plain(tool, f"Tool {index}")
        function = function_of(schema) if isinstance(schema, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
            raise InputError(
                f'Tool {index} must be a function, or {{"type": "function", "function": {{"name": ...}}}} with a name '
                f"of letters, digits and _.:/-, but is {tool!r:.80}."
            )
        if not isinstance(function.get("parameters"), dict | None):
            raise InputError(f"The parameters of the tool {name} must be a JSON schema.")
        if name in names:
            raise InputError(f"Two tools are named {name}. Rename one.")
        names.add(name)
        schemas.append(schema)
    return schemas


def function_of(tool: Schema) -> Any:
    """Its name, description and parameters."""
    return tool.get("function", tool)


def _described(function: Callable[..., Any]) -> Schema:
    """From its type hints, and a docstring in Google's style."""
    name, (description, *rest) = function.__name__, _SECTION.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        raise InputError(f"A type hint of the tool {name} cannot be read: {error}.") from None
    meanings, properties, required = _meanings(sections.get("Args", "")), {}, []
    for argument, parameter in inspect.signature(function).parameters.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        try:
            properties[argument] = _schema(hints[argument] if is_named else None) | meanings.get(argument, {})
        except (KeyError, TypeError):
            raise InputError(
                f"The tool {name} needs {argument} to be a named argument with a type hint that JSON can hold, such "
                "as str or list[int]. Or give the tool as a schema."
            ) from None
        if parameter.default is parameter.empty:
            required.append(argument)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    described: Schema = {"name": name, "description": description.strip(), "parameters": parameters}
    try:
        described["return"] = _schema(hints["return"])
    except (KeyError, TypeError):  # A model never writes the result, so it need not be described.
        return {"type": "function", "function": described}
    if "Returns" in sections:
        described["return"]["description"] = sections["Returns"].strip()
    return {"type": "function", "function": described}


def _meanings(section: str) -> dict[str, Schema]:
    """What the "Args" of a docstring add to each argument's schema."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = len(section)
    for line in section.splitlines():
        if (begun := _ARGUMENT.fullmatch(line)) and len(begun[1]) <= indent:
            indent, line, current = len(begun[1]), begun[3], lines.setdefault(begun[2], [])
        if line.strip():
            current.append(line.strip())
    meanings: dict[str, Schema] = {}
    for argument, own in lines.items():
        text, listed = " ".join(own), {}
        if choices := _CHOICES.search(text):
            try:
                text, listed = text[: choices.start()].strip(), {"enum": json.loads(choices[1])}
            except ValueError:
                raise InputError(f"The choices of {argument} must be a JSON list, not {choices[1]:.60}.") from None
        meanings[argument] = listed | {"description": text}
    return meanings


def _schema(hint: Any) -> Schema:
    """Raises KeyError for a type that JSON does not have."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal or isinstance(hint, enum.EnumType):
        values = list(members) or [member.value for member in hint]
        return _of_types(list(dict.fromkeys(_TYPES[type(value)] for value in values))) | {"enum": values}
    if origin in (typing.Union, types.UnionType):
        kinds = [_schema(member) for member in members if member is not types.NoneType]
        union = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        if len(kinds) > 1 and all(list(kind) == ["type"] for kind in kinds):
            union = _of_types(sorted({kind["type"] for kind in kinds}))
        return union | ({"nullable": True} if types.NoneType in members else {})
    if hint is Any:
        return {}
    schema: Schema = {"type": _TYPES[origin or hint]}
    if members and origin is dict:
        schema["additionalProperties"] = _schema(members[1])
    elif members and (origin is list or ... in members):
        schema["items"] = _schema(members[0])
    elif members:
        schema["prefixItems"] = list(map(_schema, members))
    return schema


def _of_types(names: list[str]) -> Schema:
    return {"type": names[0] if len(names) == 1 else names}
