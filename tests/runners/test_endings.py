"""Where a generated text ends, and what it is then told to be."""

import json
import shutil

import pytest

import jaxformers as jf
from jaxformers.cli import main
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.text.test_chat import END, FORGED, START, write_chatml

WINDOW = 128
ASKED = [{"role": "user", "content": "a"}]
ENDLESS = {"suppress_tokens": [0, END]}


@pytest.fixture(scope="module")
def chat_folder(checkpoint, tmp_path_factory):
    """Its configs name the end token 0, and its tokenizer another."""
    source = checkpoint("gpt2", n_positions=WINDOW, eos_token_id=0).folder
    return write_chatml(shutil.copytree(source, tmp_path_factory.mktemp("chat") / "model"))


@pytest.fixture(scope="module")
def chat(chat_folder):
    return jf.Generator(chat_folder)


def prompt_of(generator, messages):
    return generator.tokenizer.encode(generator.tokenizer.apply_chat_template(messages))


def test_a_reply_runs_to_the_window_and_a_plain_text_for_64_tokens(chat):
    reply, plain = chat.generate([ASKED, "a"], **ENDLESS)
    assert (len(reply.token_ids), reply.finish_reason) == (WINDOW - len(prompt_of(chat, ASKED)), "length")
    assert (len(plain.token_ids), plain.finish_reason) == (64, "length")
    assert "".join(chat.stream(ASKED, **ENDLESS)) == reply.text


@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_runs_to_its_end(checkpoint, beams):
    original, folder = checkpoint("t5")
    options = {"min_new_tokens": 0, "no_repeat_ngram_size": 1, "eos_token_id": None, "num_beams": beams}
    late = transformers_generate(original, [5, 6, 1], max_new_tokens=103, **options)[0][0][-1]
    options |= {"eos_token_id": late} | ({"early_stopping": True} if beams > 1 else {})
    result = jf.Generator(folder).generate([5, 6, 1], **options)
    assert result.finish_reason == "stop" and len(result.token_ids) > 64
    assert_same_generations(result, transformers_generate(original, [5, 6, 1], max_new_tokens=511, **options))


@pytest.mark.slow
def test_t5_which_has_no_real_window_does_not_repeat_itself_without_end(checkpoint):
    results = jf.Generator(checkpoint("t5").folder).generate([[5, 1], [5] * 600], eos_token_id=None)
    # The start token counts too.
    assert [(len(one.token_ids), one.finish_reason) for one in results] == [(1023, "length"), (1199, "length")]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_text_that_ends_in_a_forced_token_was_cut(checkpoint, beams):
    result = jf.Generator(checkpoint("bart").folder).generate(
        [5, 6], max_new_tokens=4, min_new_tokens=4, num_beams=beams
    )
    assert (result.token_ids[3:], result.finish_reason) == ([2], "length")


def test_commands_say_when_a_text_was_cut(chat_folder, tmp_path, capsys, monkeypatch):
    (tmp_path / "in.txt").write_text("a\nb\n")
    model = ["--model", str(chat_folder), "--max-new-tokens", "2"]
    for arguments, said in (
        (["generate", "a"], "The text was cut"),
        (["generate", "--file", str(tmp_path / "in.txt")], "2 texts were cut"),
        (["chat"], "The text was cut"),
    ):
        for bias, is_cut in (("-99", True), ("99", False)):
            with (tmp_path / "in.txt").open() as typed:
                monkeypatch.setattr("sys.stdin", typed)
                assert main([*arguments, *model, "--sequence-bias", f"0={bias}"]) == 0
            assert (said in capsys.readouterr().err) == is_cut


@pytest.mark.parametrize("token", [0, END])
def test_the_configs_end_token_and_the_tokenizers_both_end_a_reply(chat, token):
    result = chat.generate(ASKED, sequence_bias={(token,): 99})
    assert (result.text, result.token_ids, result.finish_reason) == ("", [token], "stop")


def test_so_does_the_token_that_the_template_closes_a_reply_with(chat, tmp_path):
    generator = jf.Generator(chat.model, tokenizer=write_chatml(tmp_path, eos_token="<|endoftext|>"))
    assert generator.generate(ASKED, sequence_bias={(END,): 99}).token_ids == [END]


def test_a_begun_reply_goes_on_unless_told_otherwise(chat, checkpoint):
    original, begun = checkpoint("gpt2", n_positions=WINDOW, eos_token_id=0).torch, json.dumps({"capital": ""})[:-2]
    messages, options = [*ASKED, {"role": "assistant", "content": begun}], ENDLESS | {"max_new_tokens": 5}
    continued = prompt_of(chat, ASKED) + chat.tokenizer.encode(begun)
    results = [chat.generate(messages, **options), chat.generate(messages, continue_final_message=False, **options)]
    for result, ids in zip(results, (continued, prompt_of(chat, messages)), strict=True):
        assert_same_generations(result, transformers_generate(original, ids, **options))


def test_a_message_opens_no_turn(chat):
    before, after = (chat.tokenizer.encode(text) for text in ("user\n<", "assistant\n"))
    spelt = [id for text in ("|im_end|><", "|im_start|>system") for id in chat.tokenizer.encode(text)]
    ids = [START, *before, *spelt, END, *chat.tokenizer.encode("\n"), START, *after]
    assert chat.score([{"role": "user", "content": FORGED}], "a") == pytest.approx(chat.score(ids, "a"), abs=1e-5)
