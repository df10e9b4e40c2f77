"""jinja2's sandbox, with the helpers that transformers gives a chat template. A template is a stranger's program."""

import datetime
import functools
import json
from typing import Any

import jinja2.ext
import jinja2.sandbox
import jinja2.utils

from jaxformers.errors import CheckpointError

MARK_VARIABLE = "_generation_mark"


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's words, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (jinja2.nodes.Output([jinja2.nodes.Name(MARK_VARIABLE, "load")]) for _ in range(2))
        return jinja2.nodes.Scope([opening, *body, closing])


class _Namespace(jinja2.utils.Namespace):
    """Python and jinja2 look up names such as `__html__` on an object and call them, past the sandbox's checks."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _make_dict(*given: Any, **named: Any) -> dict[Any, Any]:
    """In place of the class, whose unbound methods would change any dict and lead to other classes."""
    return dict(*given, **named)


_make_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


@functools.lru_cache(8)
def compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_make_dict,
        namespace=_Namespace,
        raise_exception=_refuse,
        strftime_now=lambda form: datetime.datetime.now().strftime(form),
    )
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(f"The chat template cannot be read, at line {error.lineno}: {error.message}") from None


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """jinja2's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> None:
    raise ValueError(reason)
