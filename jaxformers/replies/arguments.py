"""What a tool's schema lets each argument be. Forms that write a text bare need that, to be read and to be enforced."""

from typing import Any

from jaxformers.replies.values import read_json
from jaxformers.text.tools import Schema

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
ANNOTATIONS |= {"nullable", "x-guidance", "$comment", "$id", "$schema", "$defs", "definitions"}
_PYTHON_TYPES: dict[str, Any] = {"integer": int, "number": (int, float), "object": dict, "array": list}
_WORDS: dict[str, Any] = {
    "boolean": {"true": True, "True": True, "1": True, "false": False, "False": False, "0": False},
    "null": {"null": None, "None": None},
}
_MOST_STEPS = 1000  # References may go round in a circle.


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """With references followed and unions opened. Each has one type, or lists its values, or could not be opened."""
    found, waiting = [], [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        node = one if isinstance(one := waiting.pop(0), dict) else {}
        keys = list(node.keys() - ANNOTATIONS)
        if keys == ["$ref"]:
            opened = [_pointed_at(node["$ref"], root)]
        elif keys in (["anyOf"], ["oneOf"]) or (keys == ["allOf"] and len(node["allOf"]) == 1):
            opened = list(node[keys[0]])
        elif "const" in node:
            opened = [{"enum": [node["const"]]}]
        elif isinstance(node.get("type"), list) and "enum" not in node:
            opened = [node | {"type": name, "nullable": False} for name in node["type"]]
        else:
            opened = []
            found.append(node)
        waiting[:0] = opened + [{"type": "null"}] * bool(node.get("nullable"))
    return found


def parameters_of(root: Schema) -> Schema:
    """pydantic describes a class that holds itself by a reference."""
    is_reference = "$ref" in root and "properties" not in root
    return (alternatives({"$ref": root["$ref"]}, root) or [{}])[0] if is_reference else root


def is_text(alternative: Schema) -> bool:
    """Whether it may be any text."""
    return "enum" not in alternative and (alternative.get("type") == "string" or alternative.keys() <= ANNOTATIONS)


def as_typed(value: Any, allowed: list[Schema], is_bare: bool) -> Any:
    """What a text stands for. Unless the form writes all values `is_bare`, one that may be a text stays one."""
    if isinstance(value, list) and allowed and all(one.get("type") not in ("array", None) for one in allowed):
        return [as_typed(item, allowed, is_bare) for item in value]
    if not isinstance(value, str) or any(value in one.get("enum", ()) for one in allowed):
        return value
    if not is_bare and any(is_text(one) or "type" not in one for one in allowed):
        return value
    for one in (one for one in allowed if not is_text(one)):
        if spelt := _spelt(value.strip(), one):
            return spelt[0]
    return value


def _spelt(text: str, allowed: Schema) -> list[Any]:
    """The value that it spells, if that fits."""
    kind = allowed.get("type") if isinstance(allowed.get("type"), str) else None
    if kind in _WORDS:
        return [_WORDS[kind][text]] if text in _WORDS[kind] else []
    try:
        value = read_json({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return []
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return [int(value)]
    fits = kind is None or (type(value) is not bool and isinstance(value, _PYTHON_TYPES.get(kind, ())))
    return [value] if fits else []


def _pointed_at(reference: Any, root: Schema) -> Any:
    node: Any = root
    for step in str(reference).split("/")[1:]:
        steps = dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, dict) else {}
        node = {str(key): inner for key, inner in steps.items()}.get(step.replace("~1", "/").replace("~0", "~"))
    return node
