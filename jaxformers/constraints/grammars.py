"""What a call asks of a text, as a grammar: perhaps some thinking, and then a value or calls of tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llguidance

from jaxformers.constraints.lark import ANY_TEXT, Lark, Part, quoted
from jaxformers.constraints.schemas import MOST_BYTES, MOST_NODES, check_size, checked_schemas
from jaxformers.constraints.tags import tags_rule
from jaxformers.errors import InputError
from jaxformers.replies.forms import CallSyntax, Thought
from jaxformers.text.tools import Schema

KINDS = ("json_schema", "regex", "choices", "grammar")
_JSON_LEXEME = re.compile(r'"[^"]*"|, |: |.', re.DOTALL)


class Calls(NamedTuple):
    syntax: CallSyntax
    tools: Mapping[str, Schema]
    """The parameters of each that may be called, from `checked_schemas`."""
    is_required: bool
    is_parallel: bool


def value_grammar(kind: str, given: Any) -> Part:
    if kind == "json_schema":
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        if not isinstance(schema, Mapping):
            raise InputError(f"json_schema must be a dict or a pydantic class, not {given!r:.60}.")
        return {"json_schema": checked_schemas([schema], kind)[0]}
    if kind == "choices":
        if isinstance(given, str) or not (
            isinstance(given, Sequence) and given and all(isinstance(one, str) for one in given)
        ):
            raise InputError(f"choices must be a list of texts, not {given!r:.60}.")
        check_size(kind, "|".join(given), MOST_BYTES)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, given))}"}
    if not isinstance(given, str):
        raise InputError(f"{kind} must be a text, not {given!r:.60}.")
    check_size(kind, given)
    if kind == "regex":
        if "\n" in given and re.search(r"\(\?[a-zA-Z]*x", given):  # Its first comment would never end.
            raise InputError("regex cannot be enforced: with the flag x, it must be on one line.")
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(given, 'd')}/"}
    if (count := sum(map(given.count, ":([{"))) > MOST_NODES:
        raise InputError(f"grammar has {count:,} rules and brackets, but the limit is {MOST_NODES:,}. Simplify it.")
    return {"lark_grammar": given}


def reply_grammar(
    value: Part | None,
    calls: Calls | None,
    thinking: tuple[str, str] | None,
    thought: Thought,
    space: str,
    controls: Mapping[str, int],
) -> str:
    """`space` is what stands for a first space that the text will not show: nothing, `" "` or `" "?`."""
    lark = Lark(controls)
    ways = [] if value is None or (calls and calls.is_required) else [lark.part(value)]
    is_free = calls is not None and not calls.is_required and value is None
    if calls is not None:
        rest, trigger = _calls_rule(lark, calls), calls.syntax.trigger
        if is_free:
            ways += [
                ANY_TEXT if trigger else r"/\s*([^\s{](?s:.*))?/",
                f"{lark.through(trigger) if trigger else ''} {rest}",
            ]
        else:
            ways.append(f"{lark.text(trigger)} {rest}")
    before = "" if is_free else space
    if thinking is not None and thought != "over" and not (is_free and thinking[1] not in controls):
        rest = lark.through(thinking[1]) + ("" if is_free else " /\\n{1,2}/?")
        before = rest if thought == "begun" else f"({lark.text(thinking[0])} {rest} | {before})"
    main = {"lark_grammar": "\n".join([f"start: {before} ({' | '.join(ways)})", *lark.rules])}
    return json.dumps({"grammars": [main, *lark.parts]})


def _calls_rule(lark: Lark, calls: Calls) -> str:
    """All that follows the trigger."""
    syntax, ways = calls.syntax, []
    for name, schema in calls.tools.items():
        named = lark.text(name + syntax.after_name)
        if not syntax.trigger:
            # A JSON value may begin as the call does, and llguidance would keep only the longer of two lexemes.
            named = " ".join(map(lark.text, _JSON_LEXEME.findall(syntax.first + name + syntax.after_name)))
        arguments = tags_rule(lark, name, schema) if syntax.has_tags else lark.part({"json_schema": schema})
        ways.append(f"{named} {arguments}")
    call = lark.rule(" | ".join(ways))
    more = f"({lark.text(syntax.between)} {call})*" if calls.is_parallel and syntax.between else ""
    return f"{lark.text(syntax.first) if syntax.trigger else ''} {call} {more} {lark.text(syntax.last)}"
