"""Formats, tools and reasoning, through OpenAI's and LangChain's own clients."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from jaxformers.constraints import vocabulary
from jaxformers.runners import call
from tests.chat_models import ASKED, NOTE, WEATHER, chat_model, saying
from tests.serving.servers import KEY, PATIENCE, serving

CALLS = "".join(f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{text}"}}}}\n</tool_call>' for text in "a\xe9")
PLAIN = {"model": "qwen", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


class Forecast(pydantic.BaseModel):
    """Tell the weather."""

    city: Literal["Oslo", "Li\xe8ge"]
    rains: bool


@pytest.fixture(scope="module")
def qwen(checkpoint, tmp_path_factory):
    return chat_model(checkpoint, tmp_path_factory.mktemp("qwen"), "qwen")


@pytest.fixture(scope="module")
def http(qwen):
    with serving({"qwen": qwen}) as client:
        yield client


@pytest.fixture
def script(qwen, monkeypatch):
    """`script(*replies)` has the model say those in turn. It gives a list that gains each prompt."""

    def set_replies(*replies):
        left, prompts = list(replies), []

        def processors(_):
            force, count = saying(qwen.tokenizer, left.pop(0)), len(prompts)

            def record(ids, logits):
                prompts[count:] = prompts[count:] or [qwen.tokenizer.decode(ids)]
                return logits

            return [record, force]

        monkeypatch.setattr(call, "checked_processors", processors)
        return prompts

    return set_replies


def test_parse_with_a_pydantic_class(client):
    whole = client.chat.completions.parse(messages=ASKED, response_format=Forecast, seed=0, **PLAIN).choices[0].message
    with client.chat.completions.stream(messages=ASKED, response_format=Forecast, seed=0, **PLAIN) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.parsed
    assert isinstance(whole.parsed, Forecast)
    assert client.chat.completions.create(messages=[*ASKED, whole.model_dump(), *ASKED], max_tokens=1, **PLAIN).choices
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(messages=ASKED, response_format=Forecast, max_tokens=3, **PLAIN)
    assert isinstance(client.responses.parse(input="Weather?", text_format=Forecast, **PLAIN).output_parsed, Forecast)
    any_object = client.chat.completions.create(
        messages=ASKED, response_format={"type": "json_object"}, max_tokens=1, **PLAIN
    )
    assert any_object.choices[0].message.content.startswith("{")


def expected_second_prompt(qwen, text):
    calls = [{"type": "function", "function": {"name": "note", "arguments": {"text": one}}} for one in "a\xe9"]
    reply = {"role": "assistant", "content": text, "reasoning_content": "hm", "tool_calls": calls}
    return qwen.tokenizer.apply_chat_template([*ASKED, reply, *[{"role": "tool", "content": "kept"}] * 2], tools=[NOTE])


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_loop_of_a_chat(client, qwen, script, stream):
    def ask(messages):
        if not stream:
            return client.chat.completions.create(model="qwen", messages=messages, tools=[NOTE]).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(model="qwen", messages=messages, tools=[NOTE], stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    prompts = script(f"<think>hm</think>{CALLS}", "Done.")
    first = ask(ASKED)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None, first.message.reasoning_content) == (
        "tool_calls",
        None,
        "hm",
    )
    assert [(one.function.name, json.loads(one.function.arguments)["text"]) for one in calls] == [
        ("note", "a"),
        ("note", "\xe9"),
    ]
    assert len({one.id for one in calls}) == 2
    kept = [{"type": "text", "text": "kept", "cache_control": {"type": "ephemeral"}}]
    results = [{"role": "tool", "tool_call_id": one.id, "content": kept} for one in calls]
    second = ask([*ASKED, first.message.model_dump(), *results])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "Done.", None)
    assert prompts[1] == expected_second_prompt(qwen, "")


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_loop_of_responses(client, qwen, script, stream):
    def ask(items):
        options = {"model": "qwen", "input": items, "tools": [{"type": "function", **NOTE["function"]}]}
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            seen, response = list(events), events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert (
            "".join(event.delta for event in seen if event.type == "response.output_text.delta") == response.output_text
        )
        return response

    prompts = script(f"<think>hm</think>Wait.{CALLS}", "Done.")
    first = ask(ASKED)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "kept"} for item in first.output[2:]]
    second = ask([*ASKED, *(item.model_dump() for item in first.output), *results])
    assert (second.status, second.output_text, second.usage.output_tokens) == ("completed", "Done.", 5)
    assert prompts[1] == expected_second_prompt(qwen, "Wait.")


def test_a_cut_response_and_one_that_needs_stored_state(client):
    cut = client.responses.create(input="a", instructions="b", max_output_tokens=2, temperature=0, **PLAIN)
    openai.types.responses.Response.model_validate(cut.to_dict())
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="Nothing is stored"):
        client.responses.create(input="a", previous_response_id=cut.id, stream=True, **PLAIN)


def test_a_choice_of_tools_is_enforced(client, script):
    named = {"type": "function", "function": {"name": "weather"}}
    for options in ({"tools": [NOTE, WEATHER], "tool_choice": named}, {"tools": [WEATHER], "tool_choice": "required"}):
        answer = client.chat.completions.create(messages=ASKED, n=2, parallel_tool_calls=False, **options, **PLAIN)
        assert [[one.function.name for one in choice.message.tool_calls] for choice in answer.choices] == [
            ["weather"]
        ] * 2
    script(CALLS)
    answer = client.chat.completions.create(messages=ASKED, tools=[NOTE], parallel_tool_calls=False, **PLAIN)
    assert len(answer.choices[0].message.tool_calls) == 1


def test_ignore_eos(client, qwen):
    options = {"model": "qwen", "prompt": "a", "max_tokens": 5, "logit_bias": {qwen.tokenizer.eos_token_id: 100}}
    lengths = [
        client.completions.create(**options, extra_body={"ignore_eos": flag}).usage.completion_tokens
        for flag in (False, True)
    ]
    assert lengths == [1, 5]


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(http, script, use_responses_api):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        base_url=f"{http.url}/v1", api_key=KEY, max_retries=0, use_responses_api=use_responses_api, **PLAIN
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Forecast, method=method).invoke("Weather?"), Forecast)
    script(CALLS, CALLS, "Done.")
    bound = model.bind_tools([NOTE])
    first, *chunks = bound.stream(ASKED)
    for reply in (sum(chunks, first), bound.invoke(ASKED)):
        assert [(one["name"], one["args"]) for one in reply.tool_calls] == [
            ("note", {"text": text}) for text in "a\xe9"
        ]
    results = [{"role": "tool", "tool_call_id": one["id"], "content": "kept"} for one in reply.tool_calls]
    assert bound.invoke([*ASKED, reply, *results]).text == "Done."


def with_schema(schema):
    return {
        "messages": ASKED,
        "max_tokens": 2,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


def test_a_schema_past_the_limits_gets_a_400(http):
    chain = {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}
    deep = json.loads('{"items":' * 100 + "{}" + "}" * 100)
    for schema, said in ((chain, "limit is 1,000"), (deep, "64 levels"), ({"uniqueItems": True}, "uniqueItems")):
        answer = http.post("/v1/chat/completions", json=with_schema(schema) | {"stream": True})
        assert answer.status_code == 400 and said in answer.json()["error"]["message"]


def test_compiling_a_schema_holds_no_other_request_up(http, monkeypatch):
    began, release, matcher = threading.Event(), threading.Event(), vocabulary.llguidance.LLMatcher

    def slowly(tokenizer, grammar, **options):
        if "slow" in grammar:
            began.set()
            release.wait(PATIENCE)
        return matcher(tokenizer, grammar, **options)

    monkeypatch.setattr(vocabulary.llguidance, "LLMatcher", slowly)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(http.post, "/v1/chat/completions", json=with_schema({"const": "slow"}))
        assert began.wait(PATIENCE)
        assert http.post("/v1/chat/completions", json=with_schema({"const": "quick"}) | {"stream": True}).is_success
        assert not waiting.done()
        release.set()
        assert waiting.result().is_success
