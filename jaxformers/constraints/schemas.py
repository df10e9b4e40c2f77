"""A user's JSON schema, made ready for llguidance."""

import json
from collections.abc import Iterator
from typing import Any

from jaxformers.errors import InputError
from jaxformers.text.messages import plain
from jaxformers.text.tools import Schema

MOST_BYTES, MOST_PATTERN_BYTES = 200_000, 20_000
# llguidance follows references by recursion, and a chain of a few thousand overflows the stack.
MOST_NODES = 1000
_LARGEST_MULTIPLE = 10_000  # It takes a state for each remainder.
_LARGEST_EXACT = 2**53 - 1
# With a choice of white space, a weak model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def checked_schemas(schemas: list[Any], name: str, *, are_tools: bool = False) -> list[Schema]:
    """Copies. Together they must be within the limits, since they make one grammar."""
    schemas = [plain(schema, name) for schema in schemas]
    try:
        text = json.dumps(schemas, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        check_size(name, text, MOST_BYTES)
    except ValueError as error:
        raise error if isinstance(error, InputError) else InputError(f"{name} is no JSON: {error}.") from None
    if (count := sum(map(_objects_in, schemas))) > MOST_NODES:
        raise InputError(f"{name} has {count:,} JSON objects, but the limit is {MOST_NODES:,}. Simplify it.")
    nodes = [node for schema in schemas for node in _nodes(schema)]
    names = sum(max(len(_named(node, "properties")), len(_listed(node, "required"))) for node in nodes)
    if names > MOST_NODES:
        raise InputError(f"{name} has {names:,} properties, but the limit is {MOST_NODES:,}. Simplify it.")
    patterns = [[node.get("pattern"), *_named(node, "patternProperties")] for node in nodes]
    check_size(f"The text of the patterns in {name}", "".join(str(one) for own in patterns for one in own if one))
    for node in nodes:
        if isinstance(multiple := node.get("multipleOf"), int | float) and _digits(multiple) > _LARGEST_MULTIPLE:
            raise InputError(f"{name} cannot be enforced: multipleOf={multiple} has too many digits.")
        _within_exact_numbers(node, name)
        node.pop("x-guidance", None)  # It could turn the checks off.
        if node.get("propertyNames") == {"type": "string"}:  # Zod writes this of every record.
            del node["propertyNames"]
        if are_tools and node.get("nullable") is True:
            _allow_null(node)
    return [_narrowed(schema) | {"x-guidance": _ONE_LINE} for schema in schemas]


def check_size(name: str, text: str, most: int = MOST_PATTERN_BYTES) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InputError(f"{name} holds half of a character. Remove it.") from None
    if size > most:
        raise InputError(f"{name} has {size:,} bytes, but the limit is {most:,}. Shorten it.")


def _within_exact_numbers(node: Schema, name: str) -> None:
    """llguidance holds numbers as doubles. A bound beyond their integers, such as int64's, is drawn in."""
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST_EXACT:
            node[key] = sign * _LARGEST_EXACT
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "const", "enum"):
        if any(isinstance(one, int) and abs(one) > _LARGEST_EXACT for one in (node.get(key), *_listed(node, key))):
            raise InputError(f"{name} cannot be enforced: {key} has an integer beyond 2**53. Make it a text.")


def _allow_null(node: Schema) -> None:
    """`nullable` is no keyword of JSON Schema, but it is how transformers describes an optional argument."""
    if isinstance(node.get("type"), str | list):
        node["type"] = [*(_listed(node, "type") or [node["type"]]), "null"]
    for key, null in (("enum", None), ("anyOf", {"type": "null"})):
        _listed(node, key).append(null)


def _listed(node: Schema, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def _digits(number: float) -> int:
    """Without its sign, point and exponent."""
    return int(str(abs(number)).partition("e")[0].removesuffix(".0").replace(".", ""))


def _objects_in(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_objects_in, value.values()))
    return sum(map(_objects_in, value)) if isinstance(value, list) else 0


def _named(node: Schema, key: str) -> dict[str, Any]:
    return node[key] if isinstance(node.get(key), dict) else {}


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for member in schema:
            yield from _nodes(member)
    elif isinstance(schema, dict):
        yield schema
        yield from _nodes([inner for key in _BY_NAME for inner in _named(schema, key).values()])
        yield from _nodes([schema.get(key) for key in _INNER])


def _narrowed(schema: Schema) -> Schema:
    """An object gets only the properties that it lists, unless it asks for more. Or a model would make up keys."""
    nodes = list(_nodes(schema))
    # Where several schemas describe one object, each lists only some of its properties.
    is_composed = any(
        "allOf" in node
        or "oneOf" in node
        or (node.keys() & {"anyOf", "$ref"} and node.keys() & {"properties", "required"})
        for node in nodes
    )
    for node in nodes:
        listed, required = _named(node, "properties"), node.get("required")
        if "properties" in node and not node.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref"} and not is_composed:
            node["type"] = "object"
        is_whole = not isinstance(required, list) or all(isinstance(key, str) and key in listed for key in required)
        if (
            "properties" in node
            and is_whole
            and not is_composed
            and not node.keys() & {"patternProperties", "minProperties"}
        ):
            node.setdefault("additionalProperties", False)
    return schema
