"""int4: the rounding, the choice of matrices, and whole models of every kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.kernels.matrices.int4 import LEVELS, LEVELS_DEVIATION
from jaxformers.models.weights import named_weights, with_weights
from jaxformers.quantization.gptq import to_int4
from tests import tiny
from tests.tiny import cosines, random_rows, torch_outputs

IDS = np.array(random_rows([20] * 4))
CALIBRATION = np.array(random_rows([40] * 8, seed=1))
# The mean squared error of the best 16 levels for a unit normal (Max, 1960, table I).
BEST_ERROR = 0.009497


def test_the_levels_are_the_best_sixteen_for_a_normal():
    draws = np.random.default_rng(0).normal(size=(200_000, 1))
    assert np.square(draws - LEVELS[None] / LEVELS_DEVIATION).min(1).mean() == pytest.approx(BEST_ERROR, rel=0.02)


def rounded(weight, covariance):
    """Each output's error variance, as calculated here and as predicted."""
    inputs = weight.shape[1]
    zeros, ones = np.zeros(inputs, np.float32), np.ones(inputs, np.float32)
    matrix, predicted = to_int4(weight, zeros, ones, covariance.astype(np.float32), 1e-3)
    error = np.asarray(matrix.take_rows(jnp.arange(len(weight)))) - weight
    return np.einsum("oi,ij,oj->o", error, covariance, error), np.asarray(predicted)


def least_squared_error(size):
    """Of a block of normal weights, at the best of many scales."""
    blocks = np.random.default_rng(1).normal(size=(200, 1, size, 1))
    levels = np.linspace(0.8, 1.3, 50)[None, :, None, None] * LEVELS[None, None, None] / LEVELS_DEVIATION
    return np.square(blocks - levels).min(3).sum(2).min(1).mean()


@pytest.mark.slow
@pytest.mark.sweep(but="blocks0")
@pytest.mark.parametrize("blocks", [[64], [128, 64], [128, 128]])
def test_with_independent_inputs_the_error_is_that_of_the_best_scales(blocks):
    inputs = sum(blocks)
    weight = np.random.default_rng(0).normal(size=(100, inputs)).astype(np.float32)
    variances, predicted = rounded(weight, np.eye(inputs))
    assert variances.mean() == pytest.approx(sum(map(least_squared_error, blocks)), rel=0.1)
    np.testing.assert_allclose(predicted, variances, rtol=0.02)


@pytest.mark.sweep(but="192")
@pytest.mark.parametrize("inputs", [40, 192, 300])
def test_correlated_inputs_make_up_for_each_others_errors(inputs):
    random = np.random.default_rng(0)
    weight, mixing = random.normal(size=(100, inputs)).astype(np.float32), random.normal(size=(inputs, inputs // 8))
    covariance = mixing @ mixing.T + 0.1 * np.eye(inputs)
    variances, _ = rounded(weight, covariance)
    assert variances.mean() < 0.5 * BEST_ERROR * np.trace(covariance)


def kinds(model):
    return {path: str(weight.get_value().dtype) for path, weight in named_weights(model).items()}


@pytest.mark.sweep(but="gpt2")
@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "albert", "bart"])
def test_a_model_of_each_kind_stays_close_to_pytorch_and_is_saved_exactly(checkpoint, family, tmp_path):
    torch_model, folder = checkpoint(family)
    model = jf.quantize(jf.load(folder), CALIBRATION, dtype="int4")
    stacks = {path.split(".")[0] for path, kind in kinds(model).items() if kind == "int4"}
    assert model.dtype == "int4" and stacks == ({"backbone", "decoder"} if family == "bart" else {"backbone"})
    assert kinds(model)["backbone.words.weight"] == "int8"
    logits = model(**tiny.inputs(model, IDS)).logits
    assert cosines(logits, torch_outputs(torch_model, IDS)["logits"]).mean() > 0.95
    jf.save(model, tmp_path / "saved")
    assert np.array_equal(jf.load(tmp_path / "saved")(**tiny.inputs(model, IDS)).logits, logits)


@pytest.mark.slow
def test_the_matrices_that_stay_int8_are_those_that_matter(checkpoint):
    """Of four blocks, three have their branches all but switched off."""
    model = jf.load(checkpoint("gpt2", n_layer=4, n_embd=128).folder, head=None)
    ends = [
        f"backbone.blocks.{index}.{end}.weight" for index in (0, 1, 3) for end in ("attention.out", "feed_forward.down")
    ]
    model = with_weights(model, {path: named_weights(model)[path].get_value() / 1000 for path in ends})
    found = kinds(jf.quantize(model, CALIBRATION, dtype="int4"))
    assert {path.split(".")[2] for path, kind in found.items() if kind == "int8" and ".blocks." in path} == {"2"}


@pytest.mark.sweep
def test_where_rounding_cannot_change_a_language_models_answers_no_block_stays_int8(checkpoint):
    model = jf.load(checkpoint("gpt2", n_layer=4, n_embd=128).folder)
    ends = {
        path: weight.get_value() / 1000
        for path, weight in named_weights(model).items()
        if path.endswith(("out.weight", "down.weight"))
    }
    found = kinds(jf.quantize(with_weights(model, ends), CALIBRATION, dtype="int4"))
    assert [path for path, kind in found.items() if kind == "int8"] == ["backbone.words.weight"]


@pytest.mark.slow
def test_int8_can_become_int4_and_nothing_goes_back(checkpoint):
    model = jf.load(checkpoint("gpt2").folder)
    direct = jf.quantize(model, CALIBRATION, dtype="int4")
    by_steps = jf.quantize(jf.quantize(model, CALIBRATION), CALIBRATION, dtype="int4")
    assert jax.tree.all(jax.tree.map(np.array_equal, direct, by_steps))
    for dtype in ("int8", "int4"):
        with pytest.raises(ValueError, match="int4 already"):
            jf.quantize(direct, CALIBRATION, dtype=dtype)
    with pytest.raises(ValueError, match="'int3'"):
        jf.quantize(model, CALIBRATION, dtype="int3")
