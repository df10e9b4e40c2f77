import copy
import warnings

import chex
import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.kernels.cpu import library
from jaxformers.quantization import quantize as quantize_module
from tests import tiny
from tests.answers import recorded
from tests.checkpoints.formats import state_of, write
from tests.resources import reference
from tests.tiny import VOCAB, cosines, pad, random_rows, torch_outputs

IDS = np.array(random_rows([20] * 4))
CALIBRATION = np.array(random_rows([40] * 8, seed=1))


@pytest.mark.sweep(but="bert-False|gpt2-True")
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


def with_outliers(state):
    for layer in range(2):
        norm, up = f"transformer.h.{layer}.ln_2", f"transformer.h.{layer}.mlp.c_fc"
        state[f"{norm}.weight"][:2] *= 1000
        state[f"{norm}.bias"][2] += 300
        state[f"{up}.weight"][:2] /= 1000
        state[f"{up}.bias"] -= 300 * state[f"{up}.weight"][2]
    return state


@recorded
def logits_with_outliers(model, ids):
    model = copy.deepcopy(model)
    with_outliers(model.state_dict())
    return torch_outputs(model, ids)["logits"]


def test_calibration_tames_channels_a_thousand_times_the_rest(checkpoint, tmp_path):
    original = checkpoint("gpt2").torch
    folder = write(tmp_path, "safetensors", with_outliers(state_of(original)), original.config)
    quantized = jf.quantize(jf.load(folder), CALIBRATION)
    assert cosines(quantized(IDS).logits, logits_with_outliers(original, IDS)).min() > 0.999


def test_every_form_of_calibration_means_the_same(checkpoint):
    folder = checkpoint("bert").folder
    model, tokenizer, texts = jf.load(folder), jf.load_tokenizer(folder), ["the cat", "a longer line of text"]
    rows = [tokenizer.encode(text) for text in texts]

    def centers(calibration):
        quantized = jf.quantize(model, calibration, tokenizer=tokenizer)
        return quantized.backbone.blocks[1].feed_forward.up.weight.get_value().center

    for calibration in (rows, [rows], tokenizer(texts), (np.array([row]) for row in rows)):
        chex.assert_trees_all_close(centers(calibration), centers(texts), atol=1e-5)


@recorded
def embeddings_and_their_gradient(model, ids):
    torch = reference("torch")
    embeds = model.get_input_embeddings()(torch.tensor(ids)).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(model(inputs_embeds=embeds).logits[..., 7].sum(), embeds)
    return embeds.detach().numpy(), gradient.numpy()


def test_a_row_ignores_its_neighbours_and_inputs_have_gradients(checkpoint):
    torch_model, folder = checkpoint("bert")
    model = jf.load(folder)
    quantized = jf.quantize(model, CALIBRATION)
    other, _ = pad([IDS[0].tolist(), *random_rows([20] * 3, seed=5)])
    assert np.array_equal(quantized(IDS).logits[0], quantized(other).logits[0])

    embeds, expected = embeddings_and_their_gradient(torch_model, IDS)
    slope = jax.grad(lambda x: quantized(inputs_embeds=x).logits[..., 7].sum())(embeds)
    assert cosines(slope.ravel(), expected.ravel()) > 0.995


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
