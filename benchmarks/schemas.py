"""Twenty JSON schemas of the kinds that people extract with."""

from typing import Any


def _object(optional: tuple[str, ...] = (), **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def _list(items: Any, least: int = 0, most: int = 3) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def _between(least: float, most: float, kind: str = "integer") -> dict[str, Any]:
    return {"type": kind, "minimum": least, "maximum": most}


_TEXT, _WORD, _FLAG = {"type": "string"}, {"type": "string", "minLength": 1, "maxLength": 12}, {"type": "boolean"}
_PLACE = {"$ref": "#/$defs/place"}

SCHEMAS: dict[str, dict[str, Any]] = {
    "person": _object(name=_TEXT, age=_between(0, 120)),
    "optional keys": _object(("email", "phone"), name=_WORD, email={"type": "string", "format": "email"}, phone=_WORD),
    "nested": _object(order=_object(customer=_object(name=_WORD, vip=_FLAG), total=_between(0, 500, "number"))),
    "references": _object(start=_PLACE, end=_PLACE) | {"$defs": {"place": _object(city=_WORD, floor=_between(-2, 40))}},
    "recursive": _object(label=_WORD, children=_list({"$ref": "#"}, most=1)),
    "enum": {"enum": ["positive", "negative", "neutral"]},
    "mixed enum": _object(value={"enum": [1, 2.5, None, True, "one", {"a": [1]}]}),
    "constant": _object(version={"const": "v2"}, ok=_FLAG),
    "exclusive bounds": _object(share={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "multiples": _list(_between(-100, 100) | {"multipleOf": 5}, 2, 4),
    "unicode keys": _object(**{"\u540d\u524d": _WORD, "gr\xf6\xdfe": _between(1, 9), "\U0001f600": _FLAG}),
    "unicode values": _list(
        {"enum": ["\u6771\u4eac", "Z\xfcrich", "\u041c\u043e\u0441\u043a\u0432\u0430", "\U0001f30d"]}, 1
    ),
    "escapes": _object(**{'say "hi"\\': {"enum": ["a\nb", "tab\there", 'quote"']}}),
    "pattern": _object(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "formats": _object(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    "tuple": {"type": "array", "prefixItems": [_WORD, _between(0, 9), _FLAG], "items": False, "minItems": 3},
    "nullable": _object(
        middle_name={"type": ["string", "null"], "maxLength": 8}, score={"anyOf": [_between(1, 5), {"type": "null"}]}
    ),
    "tagged union": {
        "oneOf": [
            _object(kind={"const": kind}, size=_between(1, 9)) | {"additionalProperties": False}
            for kind in ("cat", "dog")
        ]
    },
    "intersection": {"allOf": [_between(10, 99), {"minimum": 50}]},
    "map": {"type": "object", "additionalProperties": _between(0, 9), "maxProperties": 3},
}
