"""What a model does differently on an accelerator, run on a CPU that stands in for one."""

import copy

import jax
import numpy as np
import pytest

import jaxformers as jf
from benchmarks.gpu.simulation import pretend_card
from jaxformers.kernels.matrices import quantized
from tests import tiny
from tests.decoding.expected import torch_scores
from tests.tiny import cosines, pad, random_rows, torch_outputs

ROWS = random_rows([20, 3, 17, 9])

pytestmark = pytest.mark.slow


@pytest.mark.sweep(but="mistral|bart")
@pytest.mark.parametrize("family", ["bert", "mistral", "modernbert", "bart"])
def test_with_fused_attention_a_padded_batch_matches_pytorch(checkpoint, family):
    torch_model, folder = checkpoint(family, None, **({"decoder_attention_heads": 4} if family == "bart" else {}))
    model, (ids, mask) = jf.load(folder, dtype="bfloat16"), pad(ROWS)
    expected, real = torch_outputs(torch_model, ids, mask)["last_hidden_state"], np.asarray(mask, bool)
    # Only the branch for a card holds cuDNN's stand-in.
    with pretend_card(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *x, default, cuda=None, cpu=None: (cuda or default)(*x))
        run = jax.jit(lambda model: model(**tiny.inputs(model, ids, mask)).last_hidden_state)
        assert "cudnn_stand_in" in run.lower(model).as_text(debug_info=True)
        assert cosines(run(model)[real], expected[real]).min() > 0.999


@pytest.mark.sweep(but="int8")
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_the_widened_product_is_that_of_the_stored_weights(checkpoint, dtype):
    model = jf.quantize(jf.load(checkpoint("gpt2", n_inner=192).folder), ROWS, dtype=dtype)
    matrix = model.backbone.blocks[1].feed_forward.down.weight.get_value()
    x = np.random.default_rng(0).normal(size=(5, 192)).astype(np.float32)
    weights = np.asarray(matrix.take_rows(jax.numpy.arange(matrix.shape[0])), float)
    varying = (x - np.asarray(matrix.center)) @ weights.T
    error = np.asarray(quantized.widened_product(x, matrix)) - np.asarray(matrix.offset) - varying
    assert matrix.dtype == dtype and np.linalg.norm(error) < 2**-8 * np.linalg.norm(varying)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_bfloat16_model_generates_from_pages_of_its_own_type(checkpoint, beams):
    torch_model, folder = checkpoint("gpt2", n_positions=256)
    with pretend_card():
        generator = jf.Generator(folder, dtype="bfloat16", cache_mb=1)
        results = generator.generate(ROWS, max_new_tokens=140, min_new_tokens=140, num_beams=beams, logprobs=0)
        assert generator._engine._pool.layout().pages.stored.dtype == jax.numpy.bfloat16
    for row, result in zip(ROWS, results, strict=True):
        exact, near = (
            torch_scores.__wrapped__(model, row + result.token_ids)[len(row) - 1 :]
            for model in (torch_model, copy.deepcopy(torch_model).bfloat16().float())
        )
        error = np.abs([entry.logprob for entry in result.logprobs] - exact).mean()
        assert error < 3 * np.abs(near - exact).mean()  # Activations are rounded too, and not only the weights.
