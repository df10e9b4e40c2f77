"""Biases, penalties, forced tokens, min-p, sampled beams and logprobs."""

import collections

import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxformers as jf
from tests import tiny
from tests.answers import recorded
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.resources import reference

PROMPT = [1, 9, 8]
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(scope="module")
def original(checkpoint):
    return checkpoint("llama").torch


@pytest.fixture(scope="module")
def generator(checkpoint):
    return jf.Generator(checkpoint("llama").folder)


def log_probabilities(original, ids):
    return scipy.special.log_softmax(tiny.torch_outputs(original, [ids])["logits"][0], -1)


@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_biases_and_forced_tokens(original, generator, beams):
    options = EIGHT | {
        "num_beams": beams,
        "forced_bos_token_id": 7,
        "forced_eos_token_id": 2,
        "repetition_penalty": 1.3,
    }
    options["sequence_bias"] = [[[7, 20], 30.0], [[7, 20, 21], 30.0], [[8, 22], 30.0], [[40], 3.0], [[22], -2.0]]
    results = generator.generate([[1], PROMPT], **options)
    assert results[0].token_ids[:3] == [7, 20, 21] and results[1].token_ids[::7] == [22, 2]
    for ours, prompt in zip(results, [[1], PROMPT], strict=True):
        assert_same_generations(ours, transformers_generate(original, prompt, **options))


@pytest.mark.parametrize(("presence", "frequency"), [(4.0, 0.0), (-3.0, 1.0)])
def test_penalties_count_the_generated_tokens(original, generator, presence, frequency):
    prompt = PROMPT + generator.generate(PROMPT, **EIGHT).token_ids[:4]
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "eos_token_id": None}
    ids = generator.generate(prompt, max_new_tokens=12, **options).token_ids
    assert ids != generator.generate(prompt, max_new_tokens=12, eos_token_id=None).token_ids
    for place, scores in enumerate(log_probabilities(original, prompt + ids[:-1])[len(prompt) - 1 :]):
        counts = np.bincount(np.array(ids[:place], int), minlength=tiny.VOCAB)
        assert ids[place] == np.argmax(scores - frequency * counts - presence * (counts > 0))


def test_min_p_keeps_what_is_near_the_best(original, generator):
    weights = np.exp(log_probabilities(original, PROMPT)[-1] / 0.8)
    kept = np.flatnonzero(weights >= 0.3 * weights.max())
    options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "min_p": 0.3, "seed": 0, "max_new_tokens": 1}
    drawn = collections.Counter(
        one.token_ids[0] for one in generator.generate(PROMPT, num_return_sequences=512, **options)
    )
    assert 1 < len(kept) < 30 and sorted(drawn) == kept.tolist()
    expected = 512 * scipy.special.softmax(np.log(weights[kept], dtype=np.float64))
    assert scipy.stats.chisquare([drawn[token] for token in kept], expected).pvalue > 1e-3


@recorded
def sampled_beams(model, prompt, count, **options):
    torch = reference("torch")
    torch.manual_seed(0)
    ids = torch.tensor([prompt] * count)
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)[
        :, len(prompt) :
    ].tolist()


@pytest.mark.slow
def test_sampled_beams_have_transformers_distribution(original, generator):
    options = {"do_sample": True, "num_beams": 2, "temperature": 1.5, "top_k": 8, "max_new_tokens": 2}
    results = generator.generate([PROMPT] * 2000, seed=0, **options)
    samples = [[one.token_ids for one in results], sampled_beams(original, PROMPT, 2000, **options)]
    ours, theirs = (collections.Counter(map(tuple, rows)) for rows in samples)
    common = [ids for ids, count in (ours + theirs).items() if count >= 20]
    assert len(common) > 5
    assert scipy.stats.chi2_contingency([[side[ids] for ids in common] for side in (ours, theirs)]).pvalue > 1e-3
    assert generator.generate([PROMPT] * 32, seed=0, **options) == results[:32]


@pytest.mark.parametrize(
    "mode",
    [
        {"do_sample": True, "temperature": 3.0, "seed": 0, "num_return_sequences": 2},
        pytest.param({"num_beams": 3, "num_return_sequences": 2}, marks=pytest.mark.slow),
    ],
    ids=["sampling", "beams"],
)
def test_logprobs_are_the_models_own(original, generator, mode):
    prompts = [PROMPT, [5] * (tiny.WINDOW - 3)]  # The second ends early, and leaves the batch.
    results = generator.generate(prompts, logprobs=3, repetition_penalty=2.0, max_new_tokens=20, **mode)
    for prompt, several in zip(prompts, results, strict=True):
        for one in several:
            expected = log_probabilities(original, prompt + one.token_ids[:-1])[len(prompt) - 1 :]
            assert [entry.token_id for entry in one.logprobs] == one.token_ids
            for entry, scores in zip(one.logprobs, expected, strict=True):
                assert list(entry.top) == np.argsort(-scores)[:3].tolist()
                tiny.assert_close([entry.logprob, *entry.top.values()], scores[[entry.token_id, *entry.top]])
    assert generator.generate(PROMPT, max_new_tokens=1).logprobs is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 0.1}, "min_p applies to sampling"),
        ({"min_p": -0.1, "do_sample": True}, "min_p=-0.1"),
        ({"logprobs": 65}, "logprobs=65.*0 to 64"),
        ({"logprobs": True}, "logprobs=True"),
        ({"sequence_bias": {5: 1.0}}, r"runs of ids with a bias"),
        ({"sequence_bias": [[[300], 1.0]]}, "300"),
        ({"sequence_bias": [[[3], float("nan")]]}, "A bias=nan"),
        ({"forced_bos_token_id": 300}, "forced_bos_token_id=300"),
        ({"logit_bias": {}}, "Use sequence_bias"),
        ({"max_length": 9}, "Use max_new_tokens"),
        ({"do_sample": True, "num_beams": 2, "num_return_sequences": 3}, "above num_beams=2"),
    ],
)
def test_a_bad_option_is_named(generator, options, message):
    with pytest.raises(jf.InputError, match=message):
        generator.generate([], **options)
