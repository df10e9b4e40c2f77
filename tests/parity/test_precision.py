"""How much int8 and float16 lose on full-size models, and how much smaller int8 is."""

import jax
import numpy as np
import pytest

import jaxformers as jf
from tests import published
from tests.resources import BERT, GPT2, data_path, on_hub, reference
from tests.rounding import plainly_rounded, relative_errors
from tests.tiny import cosines, torch_outputs

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.optimized]

# The published int8 limit of 0.1 is for random weights. Trained BERT has a few huge channels, so it is held to what
# PyTorch loses when it rounds in blocks of 32, as llama.cpp's Q8_0 does. Our blocks of 128 reach that only if
# calibration works. The largest error is one rounding's luck: from 0.17 to 0.28, by processor.
Q8_BLOCK, TRAINED_INT8_LARGEST = 32, 0.3


def war_and_peace():
    return data_path("war-and-peace.txt").read_text("utf-8")[:200_000]


def check_size(model, quantized, folder):
    jf.save(quantized, folder)
    in_memory, whole = (sum(leaf.nbytes for leaf in jax.tree.leaves(m)) for m in (quantized, model))
    on_disk = sum(path.stat().st_size for path in folder.iterdir())
    assert on_disk <= 0.3 * whole and in_memory <= 0.35 * whole


@pytest.mark.sweep(but="trained")
@pytest.mark.parametrize("weights", ["random", "trained"])
def test_the_published_precision_case(weights, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    torch.manual_seed(0)
    if weights == "random":
        torch_model, source = transformers.BertModel(transformers.BertConfig()).eval(), tmp_path / "source"
        torch_model.save_pretrained(source)
    else:
        torch_model, source = transformers.BertModel.from_pretrained(on_hub(BERT)), BERT
    rng = np.random.default_rng(0)
    (ids, other_ids), (types, other_types) = rng.integers(0, 30522, (2, 16, 50)), rng.integers(0, 2, (2, 16, 50))
    mask = np.tile(np.arange(50) < 25, (16, 1))
    expected = torch_outputs(torch_model, ids, mask, token_type_ids=types)

    def errors(model):
        out = model(ids, mask, types)
        hidden = np.abs(out.last_hidden_state - expected["last_hidden_state"])[mask].max()
        return float(hidden), float(np.abs(out.pooler_output - expected["pooler_output"]).max())

    model = jf.load(source, head=None)
    quantized = jf.quantize(model, {"input_ids": other_ids, "token_type_ids": other_types})
    check_size(model, quantized, tmp_path / "int8")
    found = {
        "float32": errors(model),
        "float16": errors(jf.load(source, head=None, dtype="float16")),
        "int8": errors(quantized),
    }
    assert errors(jf.load(tmp_path / "int8")) == found["int8"]
    limits = published.PRECISION_LIMITS | ({"int8": TRAINED_INT8_LARGEST} if weights == "trained" else {})
    for dtype, limit in limits.items():
        assert max(found[dtype]) <= limit, dtype
    if weights == "trained":
        ours, theirs = quantized(ids, mask, types).last_hidden_state[mask], expected["last_hidden_state"][mask]
        plain = torch_outputs(plainly_rounded(torch_model, "int8", Q8_BLOCK), ids, mask, token_type_ids=types)
        plain = plain["last_hidden_state"][mask]
        assert relative_errors(ours, theirs).mean() < relative_errors(plain, theirs).mean()
        assert np.quantile(np.abs(ours - theirs), 0.999) < np.quantile(np.abs(plain - theirs), 0.999)


@pytest.mark.sweep
def test_int8_gpt2_keeps_its_perplexity(tmp_path):
    ids = jf.load_tokenizer(on_hub(GPT2)).encode(" ".join(war_and_peace().split()))[:20_000]
    windows = [ids[start : start + 512] for start in range(0, len(ids), 512)]
    models = jf.load(GPT2), jf.load(GPT2, dtype="int8")
    exact, int8 = (np.exp(-np.concatenate(jf.Generator(model).score(windows)).mean()) for model in models)
    assert int8 == pytest.approx(exact, rel=0.01)
    check_size(*models, tmp_path / "int8")


@pytest.mark.sweep
def test_int8_bert_keeps_every_token():
    paragraphs = [" ".join(p.split()) for p in war_and_peace().split("\n\n")[200:400]]
    exact, int8 = (
        np.concatenate(jf.Encoder(on_hub(BERT), dtype=dtype).encode(paragraphs, pooling=None))
        for dtype in ("float32", "int8")
    )
    similarity = cosines(exact, int8)
    assert similarity.mean() >= 0.999 and (similarity > 0.98).mean() >= 0.999
