"""What a call asks of its replies, a value or calls of tools: the grammar that holds them to it, and their parser."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxformers.constraints.grammars import KINDS, Calls, reply_grammar, value_grammar
from jaxformers.constraints.guide import Guide
from jaxformers.constraints.schemas import checked_schemas
from jaxformers.constraints.vocabulary import Vocabulary
from jaxformers.errors import InputError, check_choice, suggest, warn_caller
from jaxformers.replies.forms import ReplyForm, Thought
from jaxformers.replies.parser import Expected
from jaxformers.text.chat import template_variables
from jaxformers.text.codec import Codec
from jaxformers.text.tools import function_of

_CHOICES = ("auto", "none", "required")


class Speech:
    """What is worked out once of how a Generator's model writes."""

    def __init__(self, codec: Codec, vocab: int) -> None:
        self.codec, self.form, self.vocabulary = codec, ReplyForm(codec.chats), Vocabulary(codec, vocab)


class Structure:
    def __init__(self, given: Mapping[str, Any], speech: Callable[[], Speech]) -> None:
        """`speech` raises without a tokenizer, so it is called only for what needs one."""
        kinds = [kind for kind in KINDS if kind in given]
        if len(kinds) > 1:
            raise InputError(f"A call takes one constraint, but has {' and '.join(kinds)}. Leave one out.")
        self._speech, self._schema = speech, given.get("json_schema")
        self._value = value_grammar(kinds[0], given[kinds[0]]) if kinds else None
        self.variables = template_variables(given.get("tools"), given.get("chat_template_kwargs", {}))

        functions = {function_of(tool)["name"]: function_of(tool) for tool in self.variables["tools"] or ()}
        choice, self._is_parallel = given.get("tool_choice", "auto"), given.get("parallel_tool_calls", True)
        check_choice("parallel_tool_calls", self._is_parallel, (True, False))
        if choice not in _CHOICES[:2] and not (functions and choice in (*_CHOICES, *functions)):
            mend = suggest(choice, functions) or f" Choose from {', '.join(map(repr, (*_CHOICES, *functions))):.200}."
            raise InputError(f"tool_choice={choice!r:.60} names no tool.{mend if functions else ' Give tools.'}")
        self._is_required, self._forbids_calls = choice not in _CHOICES[:2], choice == "none" and bool(functions)
        if choice not in _CHOICES:
            functions, self._is_parallel = {choice: functions[choice]}, False
        self._functions = {} if choice == "none" else functions
        self._name = " with ".join([*kinds, *["A schema in tools"] * bool(self._functions)])

    @property
    def has_value(self) -> bool:
        return self._value is not None

    @functools.cached_property
    def _calls(self) -> Calls | None:
        """What a grammar must enforce of the calls, if anything. Otherwise the model writes as it would."""
        functions = self._functions
        if not functions:
            return None
        form = self._speech().form
        form.refuse_unknown_calls()
        is_needed = self._is_required or self.has_value or any(one.get("strict") for one in functions.values())
        if form.syntax is None and is_needed:
            raise InputError(
                "This checkpoint's form of tool calls can be read, but not enforced. Leave tool_choice at 'auto', "
                "with no constraint and no strict tool."
            )
        if form.syntax is None or (self._is_parallel and not is_needed):
            return None
        schemas = [
            {"type": "object", **(one.get("parameters") or {"properties": {}})}
            if self._is_required or one.get("strict")
            else {"type": "object"}
            for one in functions.values()
        ]
        tools = dict(zip(functions, checked_schemas(schemas, "The schema of the tools", are_tools=True), strict=True))
        return Calls(form.syntax, tools, self._is_required, self._is_parallel)

    def banned_tokens(self) -> list[int]:
        """For `tool_choice="none"`: the one that would open a call."""
        if not self._forbids_calls or (syntax := self._speech().form.syntax) is None:
            return []
        controls = self._speech().codec.chats.control_ids
        return [controls[syntax.trigger]] if syntax.trigger in controls else []

    def guides(self, thought: Thought, begins_text: bool) -> Callable[[int, tuple[int, ...]], Guide] | None:
        """What makes a guide, of where the text starts and its end tokens."""
        if self._value is None and self._calls is None:
            return None
        speech = self._speech()
        vocabulary, chats = speech.vocabulary, speech.codec.chats
        if not vocabulary.is_usable:
            raise InputError(
                f"{self._name} cannot be enforced, since this tokenizer rewrites the text that it decodes."
            )
        thinking = speech.form.thinking if thought != "over" else None
        controls = chats.control_ids if thinking or self._calls else {}

        def compiled(space: str) -> Any:
            grammar = reply_grammar(self._value, self._calls, thinking, thought, space, controls)
            return vocabulary.compile(grammar, self._name)

        matcher = compiled("")
        if begins_text and speech.codec.pipeline.drops_first_space:
            # The text will lack its first space. So the model may write one more, and must if the grammar has one.
            wants_space = matcher.deep_copy().validate_tokens(vocabulary.tokenizer().greedy_tokenize(" "))
            matcher = compiled('" "' if wants_space else '" "?')
        return functools.partial(Guide, matcher, self._name, vocabulary.size)

    def is_plain(self) -> bool:
        """Whether a chat's reply is all text."""
        return self._speech().form.is_plain(bool(self._functions))

    def expected(self, prompt: str, thought: Thought) -> Expected:
        tools = {name: function.get("parameters") or {} for name, function in self._functions.items()}
        expected = self._speech().form.expected(prompt, thought, tools, self.has_value)
        return expected if self._is_parallel else expected._replace(most_calls=1)

    def parsed(self, text: str) -> Any:
        """The value of a text that has met the grammar."""
        if self._schema is None:
            return None
        try:
            return getattr(self._schema, "model_validate_json", json.loads)(text)
        except ValueError as error:  # A class may have checks that its schema does not tell of.
            warn_caller(f"A reply meets json_schema, but its `parsed` is None: {error}")
            return None
