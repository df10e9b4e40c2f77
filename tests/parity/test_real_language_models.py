"""Published language models against transformers. benchmarks/measures/language_models.py goes further."""

import numpy as np
import pytest

import jaxformers as jf
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.resources import on_hub, reference
from tests.text.samples import awkward_texts
from tests.tiny import assert_close, torch_outputs

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]

SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
GRANITE = "ibm-granite/granite-4.0-350m"
CHAT = [{"role": "user", "content": "What is the capital of Norway?"}]


def in_pytorch(name):
    transformers = reference("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(on_hub(name), dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.sweep(but="SmolLM2")
@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_replies_are_transformers(name):
    (original, tokenizer), generator = in_pytorch(name), jf.Generator(name)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert generator.tokenizer.apply_chat_template(CHAT) == text
    expected = transformers_generate(original, tokenizer.encode(text), max_new_tokens=12)
    reply = generator.generate(CHAT, max_new_tokens=12)
    assert_same_generations(reply, expected)
    assert reply.text == tokenizer.decode(expected[0][0], skip_special_tokens=True)


@pytest.mark.sweep
def test_pythias_logits():
    original, tokenizer = in_pytorch(PYTHIA)
    ids = np.array([tokenizer.encode("The lighthouse keeper climbed the stairs at dusk, and lit the lamp.")])
    expected = torch_outputs(original, ids)["logits"]
    assert_close(jf.load(PYTHIA)(ids).logits, expected, 1e-3 * np.abs(expected).max())


@pytest.mark.sweep(but="SmolLM2|pythia")
@pytest.mark.parametrize("name", [SMOLLM2, PYTHIA, GRANITE, "HuggingFaceTB/SmolLM3-3B"])
def test_their_tokenizers(name):
    ours, theirs = jf.load_tokenizer(on_hub(name)), reference("transformers").AutoTokenizer.from_pretrained(name)
    for text in ["a   12345  6\n\n    7", *awkward_texts(200)]:
        assert ours.encode(text) == theirs.encode(text), text
