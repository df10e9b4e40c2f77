"""The published MPNet, ModernBERT and ALBERT against PyTorch."""

import csv

import numpy as np
import pytest

import jaxformers as jf
from tests.resources import data_path, on_hub, reference
from tests.tiny import assert_close, cosines, torch_outputs

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]


@pytest.mark.sweep
def test_mpnet_embeds_as_sentence_transformers_does():
    name = on_hub("sentence-transformers/all-mpnet-base-v2")
    with data_path("stsb-dev.csv").open(encoding="utf-8", newline="") as stream:
        texts = [row[0] for row in csv.reader(stream)][::25]
    texts.append(" ".join(texts[:20]))  # Further than the last bucket of distances begins.
    expected = reference("sentence_transformers").SentenceTransformer(name).encode(texts, batch_size=8)
    embedder = jf.Embedder(name)
    assert_close(embedder.embed(texts), expected)
    assert cosines(jf.Embedder(embedder.model, tokenizer=name, dtype="int8").embed(texts), expected).mean() >= 0.999


@pytest.mark.sweep(but="albert")
@pytest.mark.parametrize(
    ("name", "lengths"), [("answerdotai/ModernBERT-base", [16, 129, 300]), ("albert/albert-base-v2", [16, 100])]
)
def test_hidden_states_and_mask_predictions(name, lengths):
    original = reference("transformers").AutoModelForMaskedLM.from_pretrained(on_hub(name))
    model, tok = jf.load(name), jf.load_tokenizer(name)
    text = data_path("war-and-peace.txt").read_text("utf-8")[20_000:22_000]
    rows = [np.array(tok(text, max_length=length)["input_ids"][0]) for length in lengths]
    for row in rows:
        row[5::7] = tok.mask_token_id
    for row, states in zip(rows, jf.Encoder(model).encode(rows, pooling=None), strict=True):
        expected = torch_outputs(original.base_model, row[None])["last_hidden_state"][0]
        assert_close(states, expected, 1e-3 * np.abs(expected).max())
    expected = torch_outputs(original, rows[1][None])["logits"][0, 5::7]
    assert_close(model(rows[1]).logits[5::7], expected, 1e-3 * np.abs(expected).max())
