"""From the text of a call to its value: the content parsers that a `response_template` may name.

Each raises ValueError for a text that it cannot read whole.
"""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import regex

Arguments = Mapping[str, Any]

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_PYTHON_PIECE = regex.compile(
    rf"""(?P<string>{_JSON_STRING}|'(?:[^'\\]|\\.)*')|(?P<name>[A-Za-z_][\w.-]*)\s*(?P<sign>[(=])|\)|True|False|None"""
)
_AS_JSON = {")": "}}", "True": "true", "False": "false", "None": "null"}


def read_json(text: str) -> Any:
    """A number too large for a float becomes the largest, since JSON has no infinity to send on."""
    return json.loads(text, parse_float=lambda number: max(min(float(number), sys.float_info.max), -sys.float_info.max))


def parse_value(text: str, parser: str, arguments: Arguments) -> Any:
    return PARSERS[parser](text, arguments)


def _text(text: str, arguments: Arguments) -> str:
    return text.strip() if arguments.get("strip", True) else text


def _json(text: str, arguments: Arguments) -> Any:
    """Some models mark strings with tokens of their own, or leave keys bare."""
    marked = [f"{regex.escape(start)}(.*?){regex.escape(end)}" for start, end in arguments.get("string_delims", ())]
    bare_keys = [r"(?<=[{,]\s*)(\w+)(?=\s*:)"] if arguments.get("unquoted_keys") else []

    def quoted(found: regex.Match) -> str:
        return found[0] if found.lastindex is None else json.dumps(found[found.lastindex])

    try:
        return read_json(regex.sub("|".join([*marked, _JSON_STRING, *bare_keys]), quoted, text, flags=regex.DOTALL))
    except ValueError:
        if arguments.get("allow_non_json"):
            return _text(text, arguments)
        raise


def _inner(text: str, parser: Arguments | None) -> Any:
    return text if parser is None else parse_value(text, parser.get("name", "text"), parser.get("args", {}))


def _tags(text: str, arguments: Arguments) -> dict[str, Any]:
    pattern, end = regex.compile(arguments["tag_pattern"], regex.DOTALL), 0
    by_group = arguments.get("value_parser_by") or {}
    found: dict[str, list[Any]] = {}
    for tag in pattern.finditer(text):
        groups, end = tag.groupdict(), tag.end()
        parser = by_group.get("parsers", {}).get(groups.get(by_group.get("group")), arguments.get("value_parser"))
        found.setdefault(groups["key"], []).append(_inner(groups.get("value", ""), parser))
    if (begun := pattern.search(text, end, partial=True)) and begun[0].strip():
        raise ValueError("The last tag is not closed.")
    # Only our own forms say this. Others leave commas and closing tags between their tags.
    if arguments.get("only_tags") and (pattern.sub("", text).strip() or any(len(own) > 1 for own in found.values())):
        raise ValueError("There is more than one tag for each key.")
    merges = arguments.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _lines(text: str, arguments: Arguments) -> dict[str, Any]:
    lines = [_text(line, arguments) for line in text.split(arguments.get("line_sep", "\n"))]
    pairs = [line.partition(arguments.get("kv_sep", ":")) for line in lines]
    parser = arguments.get("value_parser")
    return {_text(key, arguments): _inner(_text(value, arguments), parser) for key, sign, value in pairs if sign}


def _python_calls(text: str, arguments: Arguments) -> Any:
    """`[f(a=1)]` is rewritten as JSON. Python's own parser would refuse names such as `get-time` and `from`."""

    def as_json(piece: regex.Match) -> str:
        if piece["string"]:
            inner = regex.sub(r'\\.|"', lambda one: {"\\'": "'", '"': '\\"'}.get(one[0], one[0]), piece[0][1:-1])
            return f'"{inner}"'
        if piece["sign"] == "(":
            return f'{{"name": "{piece["name"]}", "arguments": {{'
        return f'"{piece["name"]}":' if piece["sign"] else _AS_JSON[piece[0]]

    return json.loads(_PYTHON_PIECE.sub(as_json, text), strict=False)


PARSERS: dict[str, Callable[[str, Arguments], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, arguments: _text(text, arguments).lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
