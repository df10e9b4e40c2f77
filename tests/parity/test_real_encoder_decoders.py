"""The published T5 and Flan-T5 against transformers. benchmarks/measures/encoder_decoders.py goes further."""

import pytest

import jaxformers as jf
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.resources import on_hub, reference
from tests.text.samples import awkward_texts

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]

SOURCES = ["translate English to German: The house is wonderful.", "translate English to French: Hello, who are you?"]


@pytest.mark.sweep(but="google-t5")
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_tokens_and_text_are_transformers(name):
    transformers = reference("transformers")
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(on_hub(name))
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(name), jf.Generator(name)
    for text in ["a <extra_id_0>, b", *awkward_texts(200)]:
        assert generator.tokenizer.encode(text) == tokenizer.encode(text), text
    for source, ours in zip(SOURCES, generator.generate(SOURCES, num_beams=3), strict=True):
        expected = transformers_generate(original, tokenizer.encode(source), num_beams=3, max_new_tokens=64)
        assert_same_generations(ours, expected)
        assert ours.text == tokenizer.decode(ours.token_ids, skip_special_tokens=True)
