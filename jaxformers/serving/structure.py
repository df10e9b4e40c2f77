"""Tools, formats and thinking as OpenAI's routes spell them, and the options of `generate` that they stand for."""

import json
import secrets
import string
from typing import Any, Literal, get_args

from pydantic import Field

from jaxformers.serving.bodies import Body, unsupported
from jaxformers.text.messages import ToolCall

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
Mode = Literal["none", "auto", "required"]
_ANY_OBJECT = {"type": "object"}


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name in Function.model_fields if (value := getattr(self, name)) not in (None, False)}
        return {"type": "function", "function": fields}


class NamedSchema(Body):
    """A schema is enforced whether or not it is `strict`. The model is not shown it."""

    harmless = frozenset({"name", "description", "strict"})

    json_schema: dict[str, Any] = Field(_ANY_OBJECT, alias="schema")


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return _ANY_OBJECT if self.type == "json_object" else None


class SchemaFormat(Body):
    type: Literal["json_schema"]
    named: NamedSchema = Field(alias="json_schema")

    @property
    def json_schema(self) -> dict[str, Any]:
        return self.named.json_schema


def named_choice(name: str) -> str:
    if name in get_args(Mode):
        raise unsupported("tool_choice", f"A tool named {name} cannot be chosen by name. Rename it.")
    return name


def template_kwargs(given: dict[str, Any] | None, effort: Effort | None) -> dict[str, Any] | None:
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **(given or {})}


def new_call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
