"""Replies parse as transformers parses them, and the same whole as split at any character."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxformers as jf
from jaxformers.replies.forms import ReplyForm
from jaxformers.replies.parser import Expected, Parser, Parts
from jaxformers.replies.response_template import read_template
from jaxformers.text.tokenizer import codec_of
from tests.chat_models import ASKED, NOTE, TEMPLATES, WEATHER, published_template, write_tokenizer
from tests.resources import reference

TOOLS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in (WEATHER, NOTE)}
OSLO = jf.ToolCall("weather", {"city": "Oslo", "days": 2})
QWEN_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
TAGS_NOTE = "<tool_call>\n<function=note>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"


def read(expected, pieces, end_token):
    parser, whole = Parser(expected._replace(controls=())), Parts()
    for parts in [*map(parser.add, pieces[:-1]), parser.finish(pieces[-1], end_token)]:
        whole = Parts(whole.text + parts.text, whole.reasoning + parts.reasoning, whole.tool_calls + parts.tool_calls)
    return whole


def parsed(expected, reply, end_token=""):
    whole = read(expected, [reply], end_token)
    for pieces in ([*reply, ""], *([reply[:at], reply[at:]] for at in range(len(reply) + 1))):
        assert read(expected, pieces, end_token) == whole, pieces
    return whole


def form_of(folder, template, **config):
    tok = jf.load_tokenizer(write_tokenizer(folder, template, **config))
    return tok, ReplyForm(codec_of(tok).chats)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    made = {name: form_of(tmp_path_factory.mktemp("form"), template)[1] for name, template in TEMPLATES.items()}
    return {name: form.expected("", "ahead", TOOLS, False) for name, form in made.items()}


def note(text):
    return jf.ToolCall("note", {"text": text})


@pytest.mark.parametrize(
    ("form", "reply", "parts"),
    [
        (
            "qwen",
            f"<think>\nhm\n</think>\n\nOne moment.\n{QWEN_OSLO}\n{QWEN_OSLO}",
            ("One moment.", "hm", [OSLO, OSLO]),
        ),
        ("qwen", f"A{QWEN_OSLO} B ", ("A\nB ", "", [OSLO])),
        ("qwen", " I <think> so \n", (" I <think> so \n", "", [])),
        ("qwen", f"<think>{QWEN_OSLO}</think>No.", ("No.", QWEN_OSLO, [])),
        ("qwen", "<think>and never done", ("", "and never done", [])),
        (
            "qwen",
            '<tool_call>{"name": "note", "arguments": {"text": "</tool_call>"}}</tool_call>',
            ("", "", [note("</tool_call>")]),
        ),
        ("qwen", '<tool_call>{"name": "note", "arguments": "{\\"text\\": \\"7\\"}"}', ("", "", [note("7")])),
        (
            "qwen",
            QWEN_OSLO.replace("2", "1e999"),
            ("", "", [jf.ToolCall("weather", {"city": "Oslo", "days": sys.float_info.max})]),
        ),
        ("qwen", QWEN_OSLO.replace("2", '"2"'), ("", "", [OSLO])),
        ("qwen tags", TAGS_NOTE.format("  7\n"), ("", "", [note("  7\n")])),
        (
            "qwen tags",
            TAGS_NOTE.format("</parameter>, </function></tool_call>."),
            ("", "", [note("</parameter>, </function></tool_call>.")]),
        ),
        ("llama", '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}', ("", "", [OSLO])),
        (
            "mistral list",
            'Hm[TOOL_CALLS] [{"name": "note", "arguments": {"text": "}]"}}] Done',
            ("Hm\nDone", "", [note("}]")]),
        ),
        (
            "mistral",
            '[TOOL_CALLS]note[ARGS]{"text": "[TOOL_CALLS]"}[TOOL_CALLS]note[ARGS]{"text": ""}',
            ("", "", [note("[TOOL_CALLS]"), note("")]),
        ),
    ],
)
def test_known_forms(forms, form, reply, parts):
    assert parsed(forms[form], reply) == Parts(*parts)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("qwen", f"So:\n{QWEN_OSLO.replace('weather', 'unknown')} "),
        ("qwen", QWEN_OSLO.replace("}}", "}")),
        ("qwen", QWEN_OSLO.replace("2", "NaN")),
        ("qwen", QWEN_OSLO.replace("Oslo", "\\ud800")),
        ("qwen", '<tool_call>{"name": "weather"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("qwen tags", "<tool_call>\n<function=note>\n<parameter=text>\na\n</function>\n</tool_call>"),
        ("qwen tags", '<tool_call>\n<function=note>\n{"text": "a"}\n</function>\n</tool_call>'),
        ("qwen tags", TAGS_NOTE.format("a\n</parameter>\n<parameter=text>\nb")),
        ("qwen tags", TAGS_NOTE.format("a").replace("<parameter", "so: <parameter")),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", 'Write {"name": "note", "parameters": {"text": ""}}'),
        (
            "mistral list",
            '[TOOL_CALLS][{"name": "note", "arguments": {"text": ""}}, {"name": "other", "arguments": {}}]',
        ),
    ],
)
def test_what_is_no_call_stays_text(forms, form, reply):
    assert parsed(forms[form], reply) == Parts(reply)


@pytest.mark.parametrize(("form", "call"), [("qwen", QWEN_OSLO), ("qwen tags", TAGS_NOTE.format(TAGS_NOTE[:-40]))])
def test_a_cut_call_stays_text(forms, form, call):
    for length in range(len(call)):
        assert read(forms[form], [call[:length]], None) == Parts(call[:length])


_PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", QWEN_OSLO, TAGS_NOTE, "[TOOL_CALLS]", "note[ARGS]"]


@given(st.lists(st.sampled_from([*_PIECES, "<", "{}", "}]", " ", "\n", "a"]), max_size=5), st.booleans(), st.data())
def test_no_split_changes_any_reply(forms, pieces, is_constrained, data):
    expected = forms[data.draw(st.sampled_from(sorted(forms)))]._replace(is_constrained=is_constrained)
    reply = "".join(pieces)
    assert read(expected, [*reply, ""], "") == read(expected, [reply], "")


def test_text_is_told_as_it_comes(forms):
    parser = Parser(forms["qwen"]._replace(controls=()))
    told = [parser.add(piece) for piece in ("<think>", "a", "</think>", "b", " <tool", "s")]
    assert [(one.reasoning, one.text) for one in told] == [
        ("", ""),
        ("a", ""),
        ("", ""),
        ("", "b"),
        ("", ""),
        ("", " <tools"),
    ]


def written_reply(tok, reply, **variables):
    """As the template itself writes it: the prompt, the reply, and its end token."""
    prompt = tok.apply_chat_template(ASKED, tools=[WEATHER, NOTE], **variables)
    whole = tok.apply_chat_template([*ASKED, reply], tools=[WEATHER, NOTE], add_generation_prompt=False, **variables)
    assert whole.startswith(prompt)
    ends = r"(<\|im_end\|>|<\|eot_id\|>|</s>|<\|endoftext\|>|<\|tool_response>|<\|call\|>)?\s*\Z"
    text, end_token, *_ = re.split(ends, whole[len(prompt) :])
    return prompt, text, end_token or ""


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2", "mistral_medium_3_5"]
)
def test_a_published_templates_own_calls_are_read_back(name, tmp_path):
    tok, form = form_of(tmp_path, published_template(name))
    calls = [note('a "b"\n\xe9'), OSLO][: 1 if "llama" in name else 2]
    prompt, text, end_token = written_reply(tok, {"role": "assistant", "reasoning_content": "hm", "tool_calls": calls})
    parts = parsed(form.expected(prompt, form.thought(prompt, ""), TOOLS, False), text, end_token)
    assert parts == Parts("", "hm" if "hm" in text else "", calls)


@pytest.mark.parametrize(
    ("chat", "response"),
    [(name, name) for name in ("qwen3", "glm4moe", "lfm2_2_5", "minicpm5", "gemma4", "gptoss")]
    + [
        ("qwen3_5_think", "qwen3_5"),
        ("llama3_2", "llama3"),
        ("olmo3_instruct", "olmo3"),
        ("nemotron_3_nano", "nemotron_3"),
    ],
)
def test_a_response_template_is_followed_as_transformers_does(chat, response, tmp_path):
    template = getattr(reference("trl.chat_template_utils"), f"{response}_template")
    tok, form = form_of(tmp_path, published_template(chat), response_template=template)
    theirs = reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    calls = [OSLO, note("a b")][: 1 if response in ("llama3", "gptoss") else 2]
    for reply in ({"content": "It rains,\nI think."}, {"tool_calls": calls}):
        prompt, text, end_token = written_reply(tok, {"role": "assistant", "thinking": "hm", **reply})
        ours = parsed(form.expected(prompt, "ahead", TOOLS, False), text, end_token)
        message = theirs.parse_response(text + end_token, prefix=prompt, tools=[WEATHER, NOTE])
        assert ours.text == message.get("content", "")
        assert ours.reasoning == message.get("reasoning_content", message.get("thinking", ""))
        assert ours.tool_calls == [jf.ToolCall(**call["function"]) for call in message.get("tool_calls", ())]
        assert ours.tool_calls == reply.get("tool_calls", [])


@pytest.mark.parametrize(
    ("field", "body"),
    [
        (
            {
                "content": "python-call-list",
                "transform_each": True,
                "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
            },
            """[weather(city='O\\'s "lo" (a=1)', days=2), note(text="True", from=[None, {'a': False}])]""",
        ),
        (
            {"content": "kv-lines", "transform": {"function": {"name": "weather", "arguments": "{content}"}}},
            "city: Oslo: east\n\n days : 2.0",
        ),
    ],
)
def test_the_other_content_parsers_are_transformers(field, body):
    template = {"start_anchor": "A:", "fields": {"tool_calls": {"open": "<", "close": ">"} | field}}
    ours = parsed(Expected(read_template(template).fields, TOOLS), f"<{body}>")
    parse_response = reference("transformers.utils.chat_parsing").parse_response
    theirs = parse_response(f"<{body}>", template, prefix="", tools=[WEATHER, NOTE])["tool_calls"]
    assert ours.tool_calls == [jf.ToolCall(**one["function"]) for one in (theirs if "[" in body else [theirs])]


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ({"fields": {"a": {"content": "yaml"}}}, "yaml"),
        ({"fields": {"a": {"nested": 1}}}, "nested"),
        ({"version": 2}, "version"),
    ],
)
def test_a_response_template_that_cannot_be_followed_is_refused_by_name(template, named):
    with pytest.raises(jf.CheckpointError, match=named):
        read_template(template)
