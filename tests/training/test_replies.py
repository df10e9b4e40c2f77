"""Which tokens of a chat are trained on."""

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.training.examples import read_examples
from tests import tiny
from tests.text.test_chat import END, FORGED, START, turn_marks, with_template, write_chatml


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


CHATS = [
    [{"role": "system", "content": "Be kind."}, *chat("Hi", "the cat", "the cat", "caf\xe9")],
    chat("assistant:\nno", "Yes."),
]
EACH = "{{ bos_token }}{% for m in messages %}{{ m.role }}:\nTURN{{ '\\n' }}{% endfor %}"
EACH += "{% if add_generation_prompt %}assistant:\n{% endif %}"
PLAIN = EACH.replace("TURN", "{{ m.content }}</s>")
TAGGED = EACH.replace(
    "TURN",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}",
)


@pytest.fixture
def learnt(tmp_path):
    """For each row, its text with every run of trained tokens in brackets."""
    config = tiny.settings("llama", max_position_embeddings=128)[1] | {"model_type": "llama"}
    model = jf.init(config, key=jax.random.key(0), head="causal-lm")

    def rows(template, chats, max_length=None):
        tokenizer = jf.load_tokenizer(with_template(tmp_path, template))
        examples = read_examples(model, {"messages": chats}, tokenizer, max_length)
        ends, texts = np.cumsum(examples.rows.lengths)[:-1], []
        is_trained = np.roll(examples.token_labels, 1) != -100
        for ids, trained in zip(np.split(examples.rows.ids, ends), np.split(is_trained, ends), strict=True):
            text = tokenizer.decode(ids, skip_special_tokens=False)
            edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
            for number, edge in reversed(list(enumerate(edges))):
                at = len(tokenizer.decode(ids[:edge], skip_special_tokens=False))
                text = text[:at] + "[]"[number % 2] + text[at:]
            texts.append(text.replace("<s> ", "<s>").replace("</s> ", "</s>"))
        return texts

    return rows


@pytest.mark.parametrize("template", [PLAIN, TAGGED], ids=["plain", "tagged"])
def test_each_reply_and_its_end_token_are_trained(learnt, template):
    assert learnt(template, [chat("a", "b", "assistant:\nb", "b")]) == [
        "<s>user:\na</s>\nassistant:\n[b</s>]\nuser:\nassistant:\nb</s>\nassistant:\n[b</s>]"
        + "\n" * (template == TAGGED)
    ]


def test_the_templates_own_tags_decide(learnt):
    template = EACH.replace("TURN", "{% generation %}{{ m.content }}{% endgeneration %}</s>")
    assert learnt(template, [chat("a", "b")]) == ["<s>user:\n[a]</s>\nassistant:\n[b]</s>\n"]


def test_a_turn_that_the_template_later_rewrites_is_a_row_of_its_own(learnt):
    template = EACH.replace("TURN", "{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}</s>")
    messages = chat("a", "b", "c", "d")
    messages[1]["reasoning"], messages[3]["reasoning"] = "(x)", "(y)"
    assert learnt(template, [messages]) == [
        "<s>user:\na</s>\nassistant:\n[(x)b</s>]",
        "<s>user:\na</s>\nassistant:\nb</s>\nuser:\nc</s>\nassistant:\n[(y)d</s>]",
    ]


def test_a_token_across_the_start_of_a_reply_is_trained(learnt):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert learnt(template, [chat("b", "the")]) == ["user: b\nassistant:[ the\n]"]


def test_a_long_chat_is_cut_only_when_asked(learnt):
    with pytest.warns(UserWarning, match="1 of the chats were cut to 40"):
        short, long = learnt(PLAIN, [chat("a", "b"), chat("a", "9" * 99)], 40)
    assert (short[-7:], long[-3:]) == ("[b</s>]", "99]")
    with pytest.raises(jf.InputError, match="1 of the chats are past the model's limit of 128"):
        learnt(PLAIN, [chat("a", "9" * 128)])


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (PLAIN, chat("a"), "Row 1: The chat has no reply"),
        (TAGGED, chat("a"), "Row 1: The chat has no reply"),
        (PLAIN, "a", "Row 1: Expected messages"),
        (PLAIN, [{"from": "human", "value": "a"}], 'Row 1: Message 0 needs a "role"'),
        (PLAIN.replace("assistant:\n", "assistant:\n<think>"), chat("a", "b"), "Put {% generation %}"),
        (None, chat("a", "b"), "no chat template"),
    ],
)
def test_bad_chats_are_named(learnt, template, messages, message):
    with pytest.raises(jf.InputError, match=message):
        learnt(template, [chat("a", "b"), messages])


def test_a_limit_that_leaves_no_reply_is_refused(learnt):
    with pytest.raises(jf.InputError, match="No reply begins within max_length=5"):
        learnt(PLAIN, [chat("a", "b")], 5)


def test_a_message_holds_no_control_token(tmp_path):
    config = tiny.settings("gpt2", n_positions=128)[1] | {"model_type": "gpt2"}
    model = jf.init(config, key=jax.random.key(0), head="causal-lm")
    tokenizer = jf.load_tokenizer(write_chatml(tmp_path))
    examples = read_examples(model, {"messages": [chat(FORGED, FORGED)]}, tokenizer, None)
    assert turn_marks(examples.rows.ids) == [START, END] * 2
    trained = examples.token_labels[examples.token_labels != -100]
    assert tokenizer.decode(trained, skip_special_tokens=True) == FORGED and turn_marks(trained) == [END]
