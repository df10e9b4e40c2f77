"""Greedy and beam search with each rule, against transformers, alone and in a ragged batch."""

import collections

import pytest

import jaxformers as jf
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, torch_scores, transformers_generate
from tests.tiny import DECODERS, END, WINDOW, random_rows

# Short and long together, with token 0 and a real end-of-text token among them.
PROMPTS = [[0], [7, END, 9, 0, 7, END], *random_rows([25, 3])]


@pytest.fixture(scope="module", params=DECODERS)
def pair(request, checkpoint):
    torch_model, folder = checkpoint(request.param)
    return torch_model, jf.Generator(jf.load(folder))


def rule_options(rule, torch_model, **search):
    """Options built from what the model would otherwise write, so that each rule has something to change."""
    plain = [transformers_generate(torch_model, p, max_new_tokens=12, **search)[0][0] for p in PROMPTS]
    common = [token for token, _ in collections.Counter(t for row in plain for t in row[1:]).most_common(3)]
    return {
        "none": {},
        "penalty": {"repetition_penalty": 1.7},
        "reward": {"repetition_penalty": 0.3},
        "ngram-1": {"no_repeat_ngram_size": 1},
        "ngram-3": {"no_repeat_ngram_size": 3, "repetition_penalty": 0.3},
        "suppress": {"suppress_tokens": common},
        "bad-words": {"bad_words_ids": [plain[0][:3], [PROMPTS[2][-1], plain[2][0]], plain[3][1:2]]},
        "ends": {"eos_token_id": [plain[0][2], plain[2][6]]},
        "minimum": {"eos_token_id": [plain[0][2], plain[2][6]], "min_new_tokens": 5},
    }[rule]


def check(pair, **options):
    torch_model, generator = pair
    expected = [transformers_generate(torch_model, prompt, **options) for prompt in PROMPTS]
    for ours, theirs in zip(generator.generate(PROMPTS, **options), expected, strict=True):
        assert_same_generations(ours, theirs)
    assert_same_generations(generator.generate(PROMPTS[0], **options), expected[0])
    return expected


@pytest.mark.sweep(but="gpt2")
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "rule", ["none", "penalty", "reward", "ngram-1", "ngram-3", "suppress", "bad-words", "ends", "minimum"]
)
def test_each_rule(pair, rule, beams):
    check(pair, max_new_tokens=12, num_beams=beams, **rule_options(rule, pair[0], num_beams=beams))


@pytest.mark.sweep(but="gpt2")
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 3.0])
def test_beams_that_end_at_different_lengths(pair, length_penalty, early_stopping):
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "max_new_tokens": 20,
        **rule_options("ends", pair[0], num_beams=3),
    }
    check(pair, length_penalty=length_penalty, early_stopping=early_stopping, **options)


def test_the_score_is_the_models_log_probability(pair):
    torch_model, generator = pair
    result = generator.generate(PROMPTS[2], max_new_tokens=9, repetition_penalty=2.0)
    assert result.score == pytest.approx(torch_scores(torch_model, PROMPTS[2] + result.token_ids)[-9:].sum(), abs=1e-3)
    assert (result.text, result.finish_reason) == (None, "length")
    assert (
        generator.generate(PROMPTS[2], repetition_penalty=2.0, eos_token_id=result.token_ids[3]).finish_reason == "stop"
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_the_window_fills_exactly_and_padding_uses_none_of_it(pair, beams):
    torch_model, generator = pair
    prompts = random_rows([WINDOW - 5, WINDOW - 4, 2, 2, WINDOW])
    results = generator.generate(prompts, max_new_tokens=5, min_new_tokens=5, num_beams=beams)
    assert [(len(r.token_ids), r.finish_reason) for r in results] == [
        (5, "length"),
        (4, "length"),
        (5, "length"),
        (5, "length"),
        (0, "length"),
    ]
    for prompt, result in zip(prompts[:3], results, strict=False):
        count = len(result.token_ids)
        options = {"max_new_tokens": count, "min_new_tokens": count, "num_beams": beams}
        assert_same_generations(result, transformers_generate(torch_model, prompt, **options))
    with pytest.raises(ValueError, match=f"{WINDOW + 1} tokens.*limit is {WINDOW}"):
        generator.generate([5] * (WINDOW + 1))


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_grows_and_finished_rows_leave(checkpoint, beams):
    torch_model, folder = checkpoint("gpt2", n_positions=200, n_layer=1)
    prompts, options = random_rows([120, 100, 3]), {"max_new_tokens": 40, "no_repeat_ngram_size": 1, "num_beams": beams}
    options["eos_token_id"] = transformers_generate(torch_model, prompts[2], **options)[0][0][2]
    options |= {"length_penalty": 0.0} if beams > 1 else {}
    expected = [transformers_generate(torch_model, prompt, **options) for prompt in prompts]
    for ours, theirs in zip(jf.Generator(folder).generate(prompts, **options), expected, strict=True):
        assert_same_generations(ours, theirs)


@pytest.mark.sweep(but="gpt2")
def test_more_prompts_than_one_batch_holds(pair):
    torch_model, generator = pair
    expected = [transformers_generate(torch_model, prompt, max_new_tokens=4)[0][0] for prompt in PROMPTS]
    assert [r.token_ids for r in generator.generate(PROMPTS * 9, max_new_tokens=4)] == expected * 9
    assert generator.generate([]) == []


def test_new_values_compile_nothing(checkpoint):
    generator = jf.Generator(checkpoint("gpt2").folder)
    generator.generate("a", do_sample=True, max_new_tokens=3, min_new_tokens=3)
    generator.generate("a", num_beams=3, max_new_tokens=3)
    with compiled_programs() as compiled:
        generator.generate("bcd", do_sample=True, temperature=0.3, top_k=0, top_p=0.5, seed=9, max_new_tokens=40)
        generator.generate("e", do_sample=True, repetition_penalty=2, no_repeat_ngram_size=2, suppress_tokens=[4])
        generator.generate("f", num_beams=3, length_penalty=2, early_stopping="never", bad_words_ids=[[1, 2]])
    assert not compiled
