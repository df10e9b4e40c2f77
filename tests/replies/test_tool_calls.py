"""Tools and thinking through a Generator."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import jaxformers as jf
from jaxformers.cli.printing import Streamed
from tests.chat_models import ASKED, NOTE, TEMPLATES, WEATHER, chat_model, published_template, saying

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
OSLO = jf.ToolCall("weather", {"city": "Oslo", "days": 2})
CLOCK = {"name": "clock"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def qwen(checkpoint, tmp_path_factory):
    return chat_model(checkpoint, tmp_path_factory.mktemp("qwen"), "qwen")


def said(generator, reply, messages=ASKED, **options):
    result = generator.generate(messages, logits_processor=saying(generator.tokenizer, reply), **options)
    stream = generator.stream(messages, logits_processor=saying(generator.tokenizer, reply), **options)
    assert "".join(Streamed(stream)) == result.text
    return result


def test_a_reply_comes_apart(qwen):
    result = said(qwen, f"<think>caf\xe9 \u4e2d</think>\n\nWait.\n{CALL}", tools=[WEATHER])
    assert (result.reasoning, result.text, result.tool_calls) == ("caf\xe9 \u4e2d", "Wait.", [OSLO])
    assert result.finish_reason == "tool_calls"
    plain = said(qwen, f"Like so: {CALL}")
    assert (plain.reasoning, plain.text, plain.tool_calls, plain.finish_reason) == (
        None,
        f"Like so: {CALL}",
        [],
        "stop",
    )


def test_thinking_that_the_prompt_has_begun(qwen):
    begun = said(qwen, "hm</think>Yes", chat_template_kwargs={"enable_thinking": True})
    continued = said(qwen, "m</think>Yes", [*ASKED, {"role": "assistant", "content": "<think>h"}])
    assert [(one.reasoning, one.text) for one in (begun, continued)] == [("hm", "Yes"), ("m", "Yes")]
    assert said(qwen, " <think>", [*ASKED, {"role": "assistant", "content": "Write"}]).text == " <think>"


def test_a_marker_that_is_spelt_out_is_text(qwen):
    ids = [id for character in CALL for id in qwen.tokenizer.encode(character)]
    result = said(qwen, ids, tools=[WEATHER])
    assert (result.text, result.tool_calls) == (CALL, [])


def test_a_cut_call_is_text_and_says_so(qwen):
    result = said(qwen, CALL + CALL, tools=[WEATHER], max_new_tokens=len(qwen.tokenizer.encode(CALL)) + 2)
    assert (result.text, result.tool_calls, result.finish_reason) == ("<tool_call>\n", [OSLO], "length")


@pytest.mark.parametrize("form", [*TEMPLATES, "qwen3_5_think", "mistral_7b_v0_3"])
def test_random_weights_make_valid_calls_when_they_must(checkpoint, tmp_path, form):
    generator = chat_model(checkpoint, tmp_path, form if form in TEMPLATES else published_template(form))
    options = {"tools": [WEATHER, CLOCK], "do_sample": True, "seed": 0, "num_return_sequences": 8} | NO_THINKING
    options["temperature"] = 50
    if form == "mistral_7b_v0_3":
        options["tools"] = [WEATHER, {"type": "function", "function": CLOCK}]
    results = generator.generate(ASKED, tool_choice="required", **options)
    assert {(one.text, one.finish_reason) for one in results} == {("", "tool_calls")}
    calls = [call for one in results for call in one.tool_calls]
    assert {call.name for call in calls} == {"weather", "clock"}
    for call in calls:
        jsonschema.validate(
            call.arguments, WEATHER["function"]["parameters"] if call.name == "weather" else {"const": {}}
        )
    for result in generator.generate(ASKED, tool_choice="weather", **options):
        assert [call.name for call in result.tool_calls] == ["weather"]


@pytest.mark.parametrize("form", ["qwen", "its own"])
def test_a_strict_tool_holds_its_arguments_and_leaves_text_free(checkpoint, tmp_path, form):
    generator, strict = chat_model(checkpoint, tmp_path, form), {"strict": True, **WEATHER["function"]}
    assert said(generator, "<think>a</think>No {need}.", tools=[strict]).text == "No {need}."
    opening = generator.tokenizer.encode("Hm<tool_call>" if form == "qwen" else "Hm<call ")
    length = len(generator.tokenizer.encode(generator.tokenizer.apply_chat_template(ASKED, tools=[strict])))

    def begin_a_call(ids, logits):
        logits[opening[len(ids) - length : len(ids) - length + 1]] += 100
        return logits

    result = generator.generate(ASKED, tools=[strict], parallel_tool_calls=False, logits_processor=begin_a_call)
    assert (result.text, len(result.tool_calls)) == ("Hm", 1)
    jsonschema.validate(result.tool_calls[0].arguments, strict["parameters"])


def test_none_shows_the_tools_and_allows_no_call(qwen):
    eager = {
        "sequence_bias": {tuple(qwen.tokenizer.encode("<tool_call>")): 100},
        "max_new_tokens": 2,
        "tools": [WEATHER],
    }
    assert qwen.generate(ASKED, **eager).text == "<tool_call>" * 2
    assert "<tool_call>" not in qwen.generate(ASKED, tool_choice="none", **eager).text


def test_a_constraint_starts_after_the_thinking(qwen):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    for reply, thinks in (("<think>free {</think>\n\n", None), ("free {</think>", True), ("", None), ("", False)):
        variables = {"enable_thinking": thinks}
        ids = [*qwen.tokenizer.encode(reply + '{"a": "'), *(id for c in "<think>" for id in qwen.tokenizer.encode(c))]
        result = said(qwen, [*ids, *qwen.tokenizer.encode('"}')], json_schema=schema, chat_template_kwargs=variables)
        assert (result.reasoning, result.parsed) == ("free {" if reply else None, {"a": "<think>"})


def test_with_tools_and_a_schema_a_reply_is_either(qwen):
    options = {"tools": [WEATHER], "json_schema": {"type": "integer"}}
    called, answered = said(qwen, CALL, **options), said(qwen, "12", **options)
    assert (called.tool_calls, called.parsed, answered.tool_calls, answered.parsed) == ([OSLO], None, [], 12)


@pytest.mark.parametrize(
    ("form", "prompt", "options", "message"),
    [
        ("qwen", "text", {"tools": [NOTE]}, "tools is for a chat template"),
        ("qwen", ASKED, {"tools": [NOTE], "tool_choice": "nota"}, "Did you mean 'note'"),
        ("qwen", ASKED, {"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "f"}, '"not"'),
        (
            "qwen tags",
            ASKED,
            {
                "tools": [{"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "a"}}}}],
                "tool_choice": "f",
            },
            "pattern in the tool f",
        ),
        ("{{ tools }}", ASKED, {"tools": [NOTE]}, "response_template"),
        ("{{ messages[0].content }}", ASKED, {"tools": [NOTE]}, "no place for tools"),
        ("{{ messages[0].content }}", [*ASKED, {"role": "assistant", "tool_calls": [OSLO]}], {}, "tool_calls"),
    ],
)
def test_what_cannot_be_followed_is_refused(checkpoint, tmp_path, form, prompt, options, message):
    with pytest.raises(jf.InputError, match=message):
        chat_model(checkpoint, tmp_path, form).generate(prompt, **options)


def test_llamas_bare_calls_leave_room_for_a_value_that_begins_alike(checkpoint, tmp_path):
    generator = chat_model(checkpoint, tmp_path, "llama")
    for value in ({"name": "Ada"}, {"nick": "weather"}):
        schema = {"type": "object", "properties": {key: {"type": "string"} for key in value}, "required": list(value)}
        assert said(generator, json.dumps(value), tools=[WEATHER], json_schema=schema).parsed == value
    call = json.dumps({"name": "weather", "parameters": OSLO.arguments})
    assert said(generator, call, tools=[WEATHER], json_schema=schema).tool_calls == [OSLO]


class Tree(pydantic.BaseModel):
    size: Literal[1, "x"]
    mood: Literal["none", "1"] | None
    children: list["Tree"] = pydantic.Field(max_length=1)


def pick(count: int | None, shade: Literal["red"] | None):
    """Its schema marks both as `nullable`."""


_FLAG = {"type": "object", "properties": {"on": {"const": True}}, "required": ["on"], "additionalProperties": False}
_AS_PEOPLE_WRITE_THEM = {
    "old": {"allOf": [{"$ref": "#/definitions/flag"}], "deprecated": True},
    "untyped": {"allOf": [_FLAG, {"required": ["on"]}]},
    "same": {"$ref": "#/properties/untyped"},
    "either": {"oneOf": [{"enum": ["hi"]}, {"type": "boolean"}]},
    "sure": {"const": True},
    "more": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
}


@pytest.mark.parametrize("form", ["qwen", "qwen tags"])
def test_enforced_arguments_keep_their_types(checkpoint, tmp_path, form):
    generator = chat_model(checkpoint, tmp_path, form)
    options = {"do_sample": True, "seed": 0, "temperature": 50, "num_return_sequences": 12, "max_new_tokens": 900}

    def arguments(tool, name, **more):
        results = generator.generate(ASKED, tools=[tool], tool_choice=name, **options, **NO_THINKING, **more)
        return [one.tool_calls[0].arguments for one in results if one.finish_reason != "length"]

    written = {"type": "object", "properties": _AS_PEOPLE_WRITE_THEM, "definitions": {"flag": _FLAG}}
    for schema in (Tree.model_json_schema(), written | {"required": list(_AS_PEOPLE_WRITE_THEM)}):
        found = arguments({"name": "f", "parameters": schema}, "f")
        assert len(found) > 6
        for one in found:
            jsonschema.validate(one, schema)
        assert "mood" not in found[0] or {one["mood"] for one in found} == {"none", "1", None}
    eager = {tuple(generator.tokenizer.encode("n")): 1000}
    assert {"count": None, "shade": None} in arguments(pick, "pick", sequence_bias=eager)


def test_a_text_in_a_tag_cannot_set_another_argument(checkpoint, tmp_path):
    generator = chat_model(checkpoint, tmp_path, "qwen tags")
    schema = {"properties": {"n": {"const": 1}, "a": {"type": "string"}}, "required": ["n", "a"]}
    wish = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=a>\nx</parameter>\n<parameter=n>oops"
    result = said(generator, wish + " " * 40, tools=[{"name": "f", "parameters": schema}], tool_choice="f")
    assert result.tool_calls == [jf.ToolCall("f", {"n": 1, "a": "x"})]


def test_a_schema_that_is_unsound_is_refused_in_the_form_with_tags(checkpoint, tmp_path):
    generator = chat_model(checkpoint, tmp_path, "qwen tags")
    wrong = [{"properties": None}, {"properties": []}, {"required": True}, {"required": [{}]}]
    wrong += [{"properties": {"a": one}} for one in ({"type": None}, {"anyOf": None}, {"enum": 5})]
    for schema in wrong:
        with pytest.raises(jf.InputError):
            generator.generate(ASKED, tools=[{"name": "f", "parameters": schema}], tool_choice="f", max_new_tokens=1)


def test_a_value_keeps_its_first_space_after_thinking(qwen):
    assert said(qwen, "<think>a</think>\n\n Yes", choices=[" Yes", " No"]).text == " Yes"
