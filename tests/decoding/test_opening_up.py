"""A user's own function of the logits, captured activations, a begun answer, and new weights."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxformers as jf
from tests.answers import recorded
from tests.compiles import compiled_programs
from tests.resources import reference
from tests.tiny import VOCAB, assert_close

PROMPT = [40, 41, 42, 40, 41, 42, 40]
SHORT = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(scope="module")
def llama(checkpoint):
    return jf.Generator(checkpoint("llama").folder)


def tilt(ids, logits):
    """It depends on the whole text, and does not commute with a penalty or with normalizing."""
    return np.where((np.arange(len(logits)) + ids.sum()) % 3 == 0, logits * 0.9, logits - 3)


@recorded
def transformers_tokens(model, tilts=False, decoder_input_ids=None, **options):
    torch = reference("torch")

    def batched(ids, scores):
        return torch.tensor(np.stack([tilt(*row) for row in zip(ids.numpy(), scores.numpy(), strict=True)]))

    ids, begun = torch.tensor([PROMPT]), decoder_input_ids
    options |= {"logits_processor": [batched]} if tilts else {}
    options |= {"decoder_input_ids": torch.tensor([begun]), "use_cache": False} if begun else {}
    found = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=1, **SHORT, **options)
    return found[0, -SHORT["max_new_tokens"] :].tolist()


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 3}])
def test_a_processor_gives_transformers_tokens(checkpoint, llama, options):
    ours = llama.generate(PROMPT, logits_processor=tilt, **SHORT, **options).token_ids
    assert ours == transformers_tokens(checkpoint("llama")[0], tilts=True, **options)
    assert ours != llama.generate(PROMPT, **SHORT, **options).token_ids


def test_processors_run_in_order_and_see_each_text_once(llama):
    seen = []

    def only_40(ids, logits):
        return np.where(np.arange(VOCAB) == 40, logits, -np.inf)

    def watch(ids, logits):
        seen.append((ids.tolist(), int(np.isfinite(logits).sum())))
        return logits

    llama.generate(PROMPT, logits_processor=[only_40, watch], do_sample=True, **SHORT)
    assert seen == [(PROMPT + [40] * count, 1) for count in range(8)]


def test_a_processor_that_fails_harms_no_later_call(llama):
    usual = llama.generate(PROMPT, **SHORT)
    faults = {
        "returned None": lambda ids, logits: None,
        "NaN": lambda ids, logits: logits + np.nan,
        "banned every token": lambda ids, logits: logits - np.inf,
        "Make a second one": lambda ids, logits: llama.generate(PROMPT),
        "must be a function": 3,
    }
    for message, processor in faults.items():
        with pytest.raises(jf.InputError, match=message):
            llama.generate(PROMPT, logits_processor=processor)
    assert llama.generate(PROMPT, **SHORT) == usual


def test_temperature_0_is_greedy(llama):
    greedy = llama.generate(PROMPT, **SHORT)
    assert llama.generate(PROMPT, temperature=0, **SHORT) == greedy
    assert llama.generate(PROMPT, temperature=0.0, do_sample=True, top_p=0.9, seed=1, **SHORT) == greedy


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_captured_activations_are_probes(checkpoint, model_type):
    generator, names = jf.Generator(checkpoint(model_type).folder), ["blocks.1.*", "head.features"]
    for result in generator.generate(PROMPT, capture=names, num_beams=2, num_return_sequences=2, **SHORT):
        read = result.token_ids[:-1]
        inputs = {"input_ids": [PROMPT + read]}
        if model_type == "t5":
            inputs = {
                "input_ids": [PROMPT],
                "decoder_input_ids": [[generator.model.config.decoder_start_token_id, *read]],
            }
        _, expected = jf.inspection.probe(generator.model, **inputs, capture=names)
        assert list(result.activations) == list(expected)
        for name, activation in expected.items():
            assert result.activations[name].shape == activation.shape[1:]
            assert_close(result.activations[name], activation[0], 1e-4)


def test_a_capture_sees_what_the_steps_saw_of_an_edit(llama):
    edit = {"blocks.0.output": lambda x: x.at[:, -1].add(jnp.linspace(-1, 1, x.shape[-1])[None])}
    result = llama.generate(PROMPT, replace=edit, capture="blocks.1.output", logprobs=0, **SHORT)
    logits = jf.inspection.logit_lens(llama.model, result.activations["blocks.1.output"])[len(PROMPT) - 1 :]
    scores = np.asarray(jax.nn.log_softmax(logits))[range(8), result.token_ids]
    assert_close(scores, [one.logprob for one in result.logprobs], 1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "no_repeat_ngram_size": 2}])
def test_an_encoder_decoder_continues_as_transformers_does(checkpoint, options):
    model, folder = checkpoint("t5")
    generator, begun = jf.Generator(folder), list(range(20, 40))
    expected = transformers_tokens(model, decoder_input_ids=begun, **options)
    for given in (begun, [generator.model.config.decoder_start_token_id, *begun]):
        assert generator.generate(PROMPT, decoder_input_ids=given, **SHORT, **options).token_ids == expected


def test_a_begun_answer_may_be_a_text_for_each_prompt(checkpoint, llama):
    generator = jf.Generator(checkpoint("t5").folder)
    results = generator.generate([PROMPT] * 2, decoder_input_ids=["the", "a cat"], regex=" the")
    for result, text in zip(results, ["the", "a cat"], strict=True):
        ids = generator.tokenizer.encode(text, add_special_tokens=False)
        assert result.text == " the"
        assert_close(result.score, generator.score(PROMPT, [*ids, *result.token_ids])[len(ids) :].sum(), 1e-3)
    with pytest.raises(jf.InputError, match="for an encoder-decoder"):
        llama.generate(PROMPT, decoder_input_ids="the")


def test_a_generator_takes_the_weights_of_a_training_step(checkpoint):
    model = jf.training.add_lora(jf.load(checkpoint("llama").folder), key=jax.random.key(0))
    generator, optimizer, prompt = jf.Generator(model), optax.sgd(1.0), PROMPT * 5
    step = jf.training.make_step(lambda model, batch, key: -model(batch).logits[..., 7].mean(), optimizer)
    state, before = optimizer.init(jf.training.trainable(model)), generator.generate(prompt, **SHORT)
    for is_first in (True, False):
        model, state, _ = step(model, state, np.array([prompt]))
        for use in (generator.generate, generator.score) if is_first else ():
            with pytest.raises(jf.InputError, match="generator.model = model"):
                use(prompt)
        engine = weakref.ref(generator._engine)
        with compiled_programs() as compiled:
            generator.model = model
            after = generator.generate(prompt, **SHORT)
        assert generator.model.config == model.config and (is_first or (not compiled and engine() is None))
        assert after == jf.Generator(model).generate(prompt, **SHORT) != before
    with pytest.raises(jf.InputError, match="model_type"):
        generator.model = jf.load(checkpoint("gpt2").folder)


def test_a_running_stream_keeps_its_weights(checkpoint):
    folder = checkpoint("llama").folder
    generator = jf.Generator(folder)
    expected, stream = generator.generate(PROMPT, **SHORT).text, generator.stream(PROMPT, **SHORT)
    generator.model = jax.tree.map(lambda weight: -weight, generator.model)
    assert "".join(stream) == expected != generator.generate(PROMPT, **SHORT).text
