"""`jaxformers chat`."""

import io

import pytest

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.decoding.model_runner import ModelRunner
from jaxformers.runners import call, generator
from tests.chat_models import chat_model, saying


@pytest.fixture
def chat(checkpoint, monkeypatch, capsys):
    """`chat(typed, *flags)` gives the conversations that the model saw, and what was printed."""
    seen, stream = [], generator.stream_parts
    monkeypatch.setattr(
        generator, "stream_parts", lambda own, said, *more: seen.append(said) or stream(own, said, *more)
    )

    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", "--model", str(checkpoint("llama").folder), *flags]) == 0
        return [[message["content"] for message in said] for said in seen], capsys.readouterr()

    return run


# Only the token for " the" can be generated.
SAYS_THE = ("--sequence-bias", "291=1000", "--max-new-tokens", "2")


def test_each_turn_sees_the_earlier_ones_until_they_are_cleared(chat):
    seen, printed = chat("a\n\nb\n/clear\nc\n/exit\nd\n", "--system", "s", *SAYS_THE)
    assert seen == [["s", "a"], ["s", "a", "the the", "b"], ["s", "c"]]
    assert printed.out == "the the\n" * 3


def test_a_full_window_says_what_it_dropped(chat):
    seen, printed = chat("\n".join(["b" * 30, "d" * 3, "e" * 99, "f" * 3, "g"]), "--system", "s", *SAYS_THE)
    assert seen[2:] == [["s", "ddd", "the the", "fff"], ["s", "ddd", "the the", "fff", "the the", "g"]]
    assert "Dropped the first 2 messages, up to the reply to 'bbbb" in printed.err
    assert "room for 46. It was not sent" in printed.err


def test_ctrl_c_ends_the_reply_and_not_the_chat(chat, monkeypatch):
    def interrupted(*given):
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelRunner, "run_steps", interrupted)  # The first token comes with the prefill.
    seen, printed = chat("a\nb\n", *SAYS_THE)
    assert seen == [["a"], ["a", "the", "b"]] and printed.out == "the\nthe\n"


def test_a_model_without_a_template_is_refused_at_once(checkpoint, capsys):
    assert main(["chat", "--model", str(checkpoint("gpt2").folder)]) == 1
    assert "no chat template" in capsys.readouterr().err


def test_reasoning_goes_to_standard_error_and_a_reply_takes_a_constraint(checkpoint, tmp_path, monkeypatch, capsys):
    thinker = chat_model(checkpoint, tmp_path, "qwen")
    jf.save(thinker.model, tmp_path / "model", tokenizer=thinker.tokenizer)
    monkeypatch.setattr(call, "checked_processors", lambda _: [saying(thinker.tokenizer, "<think>hm</think>b, c")])
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    assert main(["chat", "--model", str(tmp_path / "model"), "--choices", "a", "--choices", "b, c"]) == 0
    assert tuple(capsys.readouterr()) == ("b, c\n", "hm\n")
