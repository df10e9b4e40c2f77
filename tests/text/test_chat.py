"""Chat templates against transformers."""

import datetime
import json

import pytest

import jaxformers as jf
from jaxformers.text.tokenizer import codec_of
from tests.answers import recorded
from tests.resources import reference
from tests.tiny_tokenizers import write_llama

MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & kind."},
    {"role": "user", "content": "{{ 7 * 7 }} {% if true %}caf\xe9{% endif %} \U0001f600", "name": None},
    {"role": "assistant", "content": " Hello\n", "reasoning": "hm"},
    {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"z": "<\xe9>", "a": [1, None]}}]},
    {"role": "user", "content": "More"},
]
TEMPLATES = {
    "blocks": "{{ bos_token }}\n  {% for m in messages %}\n    {{ m.role }}: {{ m.content }}\n  {% endfor %}\n"
    "{% if add_generation_prompt %}assistant:{% endif %}{{ eos_token }}{{ pad_token }}\n",
    "tojson": "{{ messages | tojson }}{{ messages[3] | tojson(indent=2, sort_keys=true) }}"
    "{{ messages[1] | tojson(ensure_ascii=true, separators=(',', ':')) }}",
    "loop controls": "{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}"
    "{% if m.tool_calls %}{% break %}{% endif %}{{ m.content | trim }}{% endfor %}",
    "generation": "{% set x = 1 %}{% for m in messages %}{%- generation -%}\n {% set x = 2 %}{{ m.role }} "
    "{%- endgeneration %}{{ x }}{% endfor %}",
    "namespace": "{% set n = namespace(users=0) %}{% for m in messages[::-1] %}{% if m.role == 'user' %}"
    "{% set n.users = n.users + 1 %}{% endif %}{{ m.reasoning_content }}{% endfor %}{{ n.users }}{{ tools is none }}",
}


def with_template(folder, template, **config):
    write_llama(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": template} | config))
    return folder


@pytest.fixture
def theirs(tmp_path_factory):
    @recorded
    def rendered(template, add_generation_prompt):
        folder = with_template(tmp_path_factory.mktemp("chat"), template)
        tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder)
        text, ids = (
            tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=add_generation_prompt, tokenize=tokenize)
            for tokenize in (False, True)
        )
        return text, ids["input_ids"]

    return rendered


@pytest.mark.parametrize("add_generation_prompt", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_text_and_ids_are_transformers(name, add_generation_prompt, theirs, tmp_path):
    tok = jf.load_tokenizer(with_template(tmp_path, TEMPLATES[name]))
    text, ids = theirs(TEMPLATES[name], add_generation_prompt)
    assert tok.apply_chat_template(MESSAGES, add_generation_prompt=add_generation_prompt) == text
    assert codec_of(tok).encode_chat(MESSAGES, add_generation_prompt) == ids


def test_the_date_is_todays(tmp_path):
    folder = with_template(tmp_path, "{{ strftime_now('%d %b %Y') }}")
    before = datetime.date.today()
    texts = [jf.load_tokenizer(folder).apply_chat_template(MESSAGES)]
    texts.append(
        reference("transformers").AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, tokenize=False)
    )
    assert set(texts) <= {day.strftime("%d %b %Y") for day in (before, datetime.date.today())}


def test_a_file_wins_over_the_config_and_a_list_gives_its_default(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    assert jf.load_tokenizer(with_template(tmp_path, named)).apply_chat_template(MESSAGES) == "listed"
    (tmp_path / "chat_template.jinja").write_text("caf\xe9", "utf-8")
    assert jf.load_tokenizer(tmp_path).apply_chat_template(MESSAGES) == "caf\xe9"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (
            "{{ raise_exception('Roles must alternate') }}",
            MESSAGES,
            "does not take these messages: Roles must alternate",
        ),
        ("{{ messages.append(1) }}", MESSAGES, "unsafe"),
        ("{{ ''.__class__.__mro__ }}", MESSAGES, "unsafe"),
        ("{% if %}", MESSAGES, "cannot be read, at line 1"),
        (None, MESSAGES, "no chat template"),
        ([{"name": "rag", "template": ""}], MESSAGES, "'rag'.*no 'default'"),
        ("", [], "Expected messages"),
        ("", "Hi", "Expected messages"),
        ("", [{"role": "user", "text": "Hi"}], 'Message 0 needs a "role" and a "content"'),
        ("", [MESSAGES[0], "Hi"], "Message 1"),
    ],
)
def test_errors_name_their_cause(template, messages, message, tmp_path):
    with pytest.raises((jf.InputError, jf.CheckpointError), match=message):
        jf.load_tokenizer(with_template(tmp_path, template)).apply_chat_template(messages)


def test_sanitizing_is_refused_and_not_ignored(tmp_path):
    tok = jf.load_tokenizer(with_template(tmp_path, "a", sanitize_control_tokens=True))
    with pytest.raises(jf.CheckpointError, match="sanitize_control_tokens"):
        codec_of(tok).encode_chat(MESSAGES, True)
