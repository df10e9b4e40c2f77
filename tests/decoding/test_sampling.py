import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxformers as jf
from jaxformers.kernels.sampling import Settings, sample
from tests.answers import recorded
from tests.kernels.cases import each_back_end
from tests.resources import reference
from tests.tiny import VOCAB, assert_close, random_rows, torch_outputs

SETTINGS = [(1.0, 50, 1.0), (0.6, 0, 0.8), (1.5, 5, 1.0), (2.0, 100, 0.9), (1.0, 0, 1.0), (1.0, 20, 0.01)]


@recorded
def filtered_by_transformers(logits, temperature, top_k, top_p):
    torch, transformers = reference("torch"), reference("transformers")
    scores = torch.tensor(logits[None] / temperature)
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    return scipy.special.softmax(transformers.TopPLogitsWarper(top_p)(None, scores)[0].double().numpy())


@recorded
def next_token_distribution(model, ids, **options):
    return filtered_by_transformers(torch_outputs(model, [ids])["logits"][0, -1], **options)


@pytest.mark.sweep(but="(0.6-0|1.0-50)")
@each_back_end
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), SETTINGS)
def test_evenly_spread_numbers_give_the_filtered_distribution(temperature, top_k, top_p, implementation):
    logits = np.random.default_rng(0).normal(0, 2, 700).astype(np.float32)
    logits[[0, 699]] = -np.inf
    uniform = np.linspace(0, np.nextafter(np.float32(1), 0), 4000, dtype=np.float32)
    options = {"draws": 1, "temperature": temperature, "top_k": top_k or 2**30, "top_p": top_p}
    settings = np.array([Settings(64, uniform=number, **options) for number in uniform], np.float32)
    none = np.full((4000, 4, 1), -1, np.float32)
    tokens = np.asarray(sample(np.tile(logits, (4000, 1)), None, none, settings, implementation=implementation)[0])[
        :, 0, 0
    ]
    expected = filtered_by_transformers(logits, temperature, top_k, top_p)
    assert (expected[tokens] > 0).all()
    assert_close(np.bincount(tokens, minlength=700) / 4000, expected, 2 / 4000)


@pytest.mark.slow
@pytest.mark.sweep(but="^0.6")
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), SETTINGS[:3])
def test_sampled_frequencies_match(checkpoint, temperature, top_k, top_p):
    torch_model, folder = checkpoint("gpt2")
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    results = jf.Generator(folder).generate(
        [5, 6, 7], do_sample=True, seed=0, max_new_tokens=1, num_return_sequences=3200, **options
    )
    counts = np.bincount([result.token_ids[0] for result in results], minlength=VOCAB)
    expected = next_token_distribution(torch_model, [5, 6, 7], **options)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0] * 3200).pvalue > 0.001


def test_a_sample_depends_on_its_seed_and_place_but_not_on_its_neighbours(checkpoint):
    generator = jf.Generator(checkpoint("gpt2").folder)

    def samples(prompts, **options):
        return [r.token_ids for r in generator.generate(prompts, do_sample=True, max_new_tokens=12, **options)]

    first, second = samples([[5, 6], [5, 6]], seed=1)
    assert first != second and len(set(first)) > 3
    assert samples([[5, 6], *random_rows([30])], seed=1)[0] == first == samples([[5, 6]], seed=1)[0]
    assert samples([*random_rows([17]), [5, 6]], seed=1)[1] == second
    assert samples([[5, 6]], seed=2**32 + 1)[0] != first and samples([[5, 6]]) != samples([[5, 6]])
