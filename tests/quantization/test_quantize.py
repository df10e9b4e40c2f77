import warnings

import chex
import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.kernels.cpu import library
from jaxformers.quantization import quantize as quantize_module
from tests import tiny
from tests.tiny import VOCAB, cosines, pad, random_rows, torch_outputs

IDS = np.array(random_rows([20] * 4))
CALIBRATION = np.array(random_rows([40] * 8, seed=1))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", ["bert", "gpt2", "ctrl"])
def test_quantizes_from_id_batches_and_a_tied_head_shares_the_table(checkpoint, model_type, tied):
    torch_model, folder = checkpoint(model_type, **{} if tied else {"tie_word_embeddings": False})
    model = jf.load(folder)
    quantized = jf.quantize(model, [CALIBRATION])
    assert (model.dtype, quantized.dtype) == ("float32", "int8")
    assert cosines(quantized(IDS).logits, torch_outputs(torch_model, IDS)["logits"]).min() > 0.999
    tables = [leaf for leaf in jax.tree.leaves(quantized) if leaf.ndim > 1 and leaf.size >= VOCAB * tiny.WIDTH]
    assert all(table.dtype == np.uint8 for table in tables)
    assert sum(len(table) == -(-VOCAB // 64) for table in tables) == (1 if tied else 2)


def test_calibration_tames_channels_a_thousand_times_the_rest(tmp_path):
    torch_model = tiny.build("gpt2")
    for block in torch_model.transformer.h:
        block.ln_2.weight.data[:2] *= 1000
        block.ln_2.bias.data[2] += 300
        block.mlp.c_fc.weight.data[:2] /= 1000
        block.mlp.c_fc.bias.data -= 300 * block.mlp.c_fc.weight.data[2]
    torch_model.save_pretrained(tmp_path)
    quantized = jf.quantize(jf.load(tmp_path), CALIBRATION)
    assert cosines(quantized(IDS).logits, torch_outputs(torch_model, IDS)["logits"]).min() > 0.999


def test_every_form_of_calibration_means_the_same(checkpoint):
    folder = checkpoint("bert").folder
    model, tokenizer, texts = jf.load(folder), jf.load_tokenizer(folder), ["the cat", "a longer line of text"]
    rows = [tokenizer.encode(text) for text in texts]

    def centers(calibration):
        quantized = jf.quantize(model, calibration, tokenizer=tokenizer)
        return quantized.backbone.blocks[1].feed_forward.up.weight.get_value().center

    for calibration in (rows, [rows], tokenizer(texts), (np.array([row]) for row in rows)):
        chex.assert_trees_all_close(centers(calibration), centers(texts), atol=1e-5)


def test_a_row_ignores_its_neighbours_and_inputs_have_gradients(checkpoint):
    torch_model, folder = checkpoint("bert")
    model = jf.load(folder)
    quantized = jf.quantize(model, CALIBRATION)
    other, _ = pad([IDS[0].tolist(), *random_rows([20] * 3, seed=5)])
    assert np.array_equal(quantized(IDS).logits[0], quantized(other).logits[0])

    import torch

    embeds = torch_model.get_input_embeddings()(torch.tensor(IDS)).detach().requires_grad_()
    (expected,) = torch.autograd.grad(torch_model(inputs_embeds=embeds).logits[..., 7].sum(), embeds)
    slope = jax.grad(lambda x: quantized(inputs_embeds=x).logits[..., 7].sum())(embeds.detach().numpy())
    assert cosines(slope.ravel(), expected.numpy().ravel()) > 0.995


@pytest.mark.parametrize(
    ("calibration", "message"),
    [(None, "tokenizer="), ([], "holds 0 tokens"), ([[1, VOCAB]], f"holds {VOCAB}"), (7, "not int"), ([None], "rows")],
)
def test_bad_calibration_is_named(checkpoint, calibration, message):
    with pytest.raises(ValueError, match=message):
        jf.quantize(jf.load(checkpoint("gpt2").folder), calibration)


def test_without_the_native_kernels_int8_works_and_warns_once(checkpoint, monkeypatch):
    torch_model, folder = checkpoint("gpt2", n_layer=1, n_embd=24)
    monkeypatch.setattr(library, "_load", lambda: "they were not built")
    quantize_module.warn_if_slow.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [jf.load(folder, dtype="int8") for _ in range(2)]
    assert sum("slower than float32" in str(warning.message) for warning in caught) == 1
    assert cosines(models[0](IDS).logits, torch_outputs(torch_model, IDS)["logits"]).min() > 0.999
    with pytest.raises(ValueError, match="they were not built"):
        jf.load(folder, implementation="native")
