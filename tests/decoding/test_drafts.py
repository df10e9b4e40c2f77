"""Speculative decoding. Whatever is guessed, the texts are transformers', and a seeded sample is what it is without."""

import array

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.decoding import model_runner, pool
from jaxformers.decoding.drafts import look_up
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.decoding.test_engine import exactly, following, pages_held
from tests.kernels.cases import needs_native
from tests.tiny import VOCAB, assert_close, random_rows

ROWS = random_rows([9, 16, 30])


class Oracle:
    """Knows the texts, and gets every `wrong`th token of them wrong."""

    def cost(self, count):
        return 0

    def __init__(self, rows, texts, wrong):
        self.texts, self.wrong = {tuple(row): text for row, text in zip(rows, texts, strict=True)}, wrong

    def guess(self, wanted):
        drafts = {}
        for chunk, count in wanted.items():
            # It goes on past the text's end, as a drafter may.
            text = self.texts[tuple(chunk.request.source or chunk.request.prompt)] + [5] * count
            places = range(start := chunk.end - len(chunk.request.prompt), start + count)
            drafts[chunk] = tuple((text[at] + (at % self.wrong == 0)) % VOCAB for at in places)
        return drafts


def with_oracle(generator, rows, texts, wrong=6):
    generator._engine.speculation.drafters = [Oracle(rows, texts, wrong)]
    return generator


def counts(generator):
    return generator._engine.speculation.drafted, generator._engine.speculation.accepted


def check_against_transformers(tiny, rows=ROWS, settings=None, **options):
    expected = [transformers_generate(tiny.torch, row, **options) for row in rows]
    generator = with_oracle(jf.Generator(tiny.folder, **settings or {}), rows, [one[0][0] for one in expected])
    for ours, theirs in zip(generator.generate(rows, **options), expected, strict=True):
        assert_same_generations(ours, theirs)
    drafted, accepted = counts(generator)
    assert 0 < accepted < drafted and not pages_held(generator)
    return generator, [one[0][0] for one in expected]


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return checkpoint("gpt2", n_positions=512)


@pytest.mark.parametrize(
    "options",
    [
        exactly(40),
        {"max_new_tokens": 40, "min_new_tokens": 9, "eos_token_id": list(range(0, 256, 9))},
        exactly(30) | {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        exactly(22) | {"forced_eos_token_id": 7},
    ],
    ids=["plain", "end-tokens", "rules", "forced-end"],
)
def test_greedy_texts_are_transformers(gpt2, options):
    check_against_transformers(gpt2, **options)


@pytest.mark.parametrize("model_type", ["mistral", "t5"])
def test_a_sliding_window_and_an_encoder_decoder(checkpoint, model_type):
    config = {"max_position_embeddings": 128} if model_type == "mistral" else {}
    check_against_transformers(checkpoint(model_type, **config), **exactly(40))


def test_a_draft_stops_at_the_models_window(gpt2):
    check_against_transformers(gpt2, random_rows([490]), **exactly(22))


def test_under_preemption_and_with_pages_that_are_then_shared(gpt2, monkeypatch):
    monkeypatch.setattr(pool, "_BUDGET_BYTES", 75_000)
    generator, texts = check_against_transformers(gpt2, **exactly(40))
    generator._engine.speculation.drafters = []
    longer = ROWS[0] + texts[0]
    assert_same_generations(
        generator.generate(longer, **exactly(5)), transformers_generate(gpt2.torch, longer, **exactly(5))
    )


def test_on_a_mesh(gpt2):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    check_against_transformers(gpt2, settings={"mesh": mesh}, **exactly(40))


def test_on_an_accelerator(gpt2, monkeypatch):
    monkeypatch.setattr(model_runner, "on_accelerator", lambda: True)
    check_against_transformers(gpt2, **exactly(40))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int8", marks=needs_native)])
def test_a_seeded_sample_keeps_its_tokens_logprobs_and_stop_string(gpt2, dtype):
    plain = jf.Generator(gpt2.folder, dtype=dtype, prompt_lookup=False)
    options = exactly(40) | {"do_sample": True, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 2}
    whole = plain.generate(ROWS, **options)
    stop = next(one for one in whole[0].text[15:] if one.isascii() and one not in whole[0].text[:15])
    generator = jf.Generator(plain.model, tokenizer=plain.tokenizer)
    with_oracle(generator, ROWS, [one.token_ids for one in whole])
    expected = plain.generate(ROWS, stop_strings=stop, **options)
    assert expected[0].finish_reason == "stop" and counts(plain) == (0, 0)
    for ours, theirs in zip(generator.generate(ROWS, stop_strings=stop, **options), expected, strict=True):
        assert (ours.text, ours.token_ids, ours.finish_reason) == (theirs.text, theirs.token_ids, theirs.finish_reason)
        assert_close([one.logprob for one in ours.logprobs], [one.logprob for one in theirs.logprobs], 1e-4)
        assert_close(ours.score, theirs.score)
    assert counts(generator)[1] > 10


def test_right_drafts_save_steps_and_wrong_ones_or_a_full_batch_stop_drafting(gpt2, steps):
    rows = random_rows([9] * 8)
    texts = [transformers_generate(gpt2.torch, row, **exactly(200))[0][0] for row in rows[:1]] * 8
    generator = with_oracle(jf.Generator(gpt2.folder), rows, texts, wrong=1000)
    assert generator.generate(rows[0], **exactly(200)).token_ids == texts[0] and len(steps) <= 2 + 200 // 8
    before = counts(generator)
    generator.generate(rows, **exactly(20))
    assert counts(generator) == before
    assert with_oracle(generator, rows, texts, wrong=1).generate(rows[0], **exactly(200)).token_ids == texts[0]
    assert 0 < counts(generator)[0] - before[0] <= 12 and counts(generator)[1] == before[1]


def test_by_default_a_text_that_repeats_itself_is_guessed_beside_beams_and_nothing_compiles(gpt2):
    generator, options = jf.Generator(gpt2.folder, cache_mb=1), exactly(60) | {"sequence_bias": [[[9], 50.0]]}
    generator.warm_up()
    with compiled_programs() as compiled:
        result = following(generator, ROWS[0], **options)
        beams = generator.generate(ROWS[1], num_beams=3, **exactly(5))
        assert result().token_ids == [9] * 60
    assert_same_generations(beams, transformers_generate(gpt2.torch, ROWS[1], num_beams=3, **exactly(5)))
    assert counts(generator)[1] > 30 and not compiled


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=20), st.integers(1, 4))
def test_look_up_finds_whole_tokens_only(tokens, size):
    ends = [end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]
    expected = tuple((tokens[ends[-1] :] * 3)[:3]) if ends else ()
    assert look_up(array.array("i", tokens), 3, (size,)) == expected


def test_an_assistant_that_agrees_has_all_its_drafts_accepted_even_when_sampling(gpt2):
    plain = jf.Generator(gpt2.folder, prompt_lookup=False)
    generator = jf.Generator(gpt2.folder, prompt_lookup=False, assistant_model=gpt2.folder)
    generator._engine.speculation.drafters[-1].step_cost = 0.05
    options = exactly(40) | {"do_sample": True, "seed": 1, "repetition_penalty": 1.3}
    expected = [one.token_ids for one in plain.generate(ROWS, **options)]
    assert [one.token_ids for one in generator.generate(ROWS, **options)] == expected
    drafted, accepted = counts(generator)
    assert drafted == accepted > 60 and not pages_held(generator._assistant)


def test_an_assistant_that_disagrees_and_has_a_shorter_window_changes_nothing(gpt2, checkpoint):
    generator = jf.Generator(gpt2.folder, assistant_model=jf.load(checkpoint("gpt2", n_layer=1, n_positions=24).folder))
    generator._engine.speculation.drafters[-1].step_cost = 0.05
    for ours, row in zip(generator.generate(ROWS, **exactly(40)), ROWS, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **exactly(40)))
    assert counts(generator)[0]


def test_an_assistant_with_another_vocabulary_or_an_encoder_is_refused(gpt2, checkpoint):
    for other in (checkpoint("llama").folder, jf.load(checkpoint("gpt2", vocab_size=VOCAB + 1).folder)):
        with pytest.raises(ValueError, match="assistant_model has another vocabulary"):
            jf.Generator(gpt2.folder, assistant_model=other)
    with pytest.raises(ValueError, match="assistant_model is for causal"):
        jf.Generator(gpt2.folder, assistant_model=checkpoint("t5").folder)
