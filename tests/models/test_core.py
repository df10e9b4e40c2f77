"""What the core offers beyond the families that use it today."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxformers as jf
from benchmarks.gpu.simulation import pretend_card
from jaxformers.kernels.gpu import cards
from jaxformers.models.weights import copy_model, with_weights
from tests.tiny import END, WINDOW, assert_close, cosines, pad, random_rows, torch_outputs

ROWS = random_rows([9, 1, 5])
IDS, MASK = pad(ROWS)
REAL = MASK.astype(bool)


def rescheduled(model, stored, schedule):
    model = copy_model(model)
    stack = model.backbone
    stack.blocks = nnx.List([copy_model(stack.blocks[index]) for index in stored])
    stack.spec = dataclasses.replace(stack.spec, blocks=tuple(block.spec for block in stack.blocks), schedule=schedule)
    return model


def test_a_block_that_runs_twice_is_stored_once_and_named_by_its_step(checkpoint):
    model = jf.load(checkpoint("gpt2").folder)
    shared, copied = rescheduled(model, [0], (0, 0)), rescheduled(model, [0, 0], (0, 1))
    assert sorted(jf.inspection.activation_names(shared)) == sorted(jf.inspection.activation_names(copied))

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def probed(model):
        out, seen = jf.inspection.probe(model, IDS, MASK, capture="up.input", replace={"1.attention.heads": 0.5})
        return out.logits.mean(), seen

    ((_, seen), slopes), ((_, expected), apart) = probed(shared), probed(copied)
    assert len(seen) == 2 and len(slopes.backbone.blocks) == 1
    for name in expected:
        assert_close(seen[name], expected[name], 1e-5)
    first, second = (block.feed_forward.up.weight[...] for block in apart.backbone.blocks)
    assert_close(slopes.backbone.blocks[0].feed_forward.up.weight[...], first + second, 1e-6)
    assert cosines(jf.quantize(shared, ROWS)(IDS).logits, copied(IDS).logits).min() > 0.99


@pytest.mark.parametrize("beams", [1, 3])
def test_a_decoder_whose_positions_start_later_generates_as_it_scores(checkpoint, beams):
    torch_model, folder = checkpoint("gpt2")
    model = jf.load(folder)
    table = np.asarray(model.backbone.positions.weight[...])
    # The same model, with two unused rows before its position table.
    shifted = with_weights(model, {"backbone.positions.weight": jax.numpy.pad(table, ((2, 0), (0, 0)))})
    shifted.config = dataclasses.replace(model.config, first_position=2, max_position_embeddings=WINDOW + 2)
    options = {"max_new_tokens": 5, "suppress_tokens": [END], "num_beams": beams}
    result = jf.Generator(shifted).generate(ROWS[0], **options, **({"length_penalty": 0} if beams > 1 else {}))
    logits = torch_outputs(torch_model, [ROWS[0] + result.token_ids])["logits"][0, len(ROWS[0]) - 1 : -1]
    chosen = jax.nn.log_softmax(logits)[np.arange(5), np.array(result.token_ids)]
    assert_close(result.score, chosen.sum(), 1e-4)


@pytest.mark.sweep(but="bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_on_a_card_a_16_bit_model_has_a_16_bit_cache_and_float32_outputs(checkpoint, dtype):
    torch_model, folder = checkpoint("gpt2")
    model, expected = jf.load(folder, dtype=dtype), torch_outputs(torch_model, IDS, MASK)["logits"]
    if jax.default_backend() == "cpu":
        assert model.init_cache(3, 9).layers[0].keys.dtype == np.float32
    with pretend_card(cards.Card("NVIDIA T4", 7)):
        assert jf.load(folder).init_cache(3, 9).layers[0].keys.dtype == np.float32
        out = model(IDS, MASK, cache=model.init_cache(3, 9), output_attentions=True)
        generated = jf.Generator(model).generate(ROWS[0], max_new_tokens=2)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(out.cache.layers)} == {dtype}
    assert out.logits.dtype == out.last_hidden_state.dtype == out.attentions[0].dtype == np.float32
    assert cosines(out.logits[REAL], expected[REAL]).min() > 0.999
    assert generated.token_ids[0] == expected[0, -1].argmax()


@pytest.mark.sweep(but="None-int8|xla-float32")
@pytest.mark.parametrize(("dtype", "pooling"), [("float32", "max"), ("int8", "mean")])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_one_rows_nan_stays_in_that_row(checkpoint, implementation, dtype, pooling):
    model = jf.load(checkpoint("bert", None).folder, dtype=dtype, implementation=implementation)
    rows = random_rows([1, 30, 2, 5, 1, 6] * 3)
    clean = jf.Encoder(model).encode(rows, pooling=pooling)
    # Only the longest rows reach this position.
    table = model.backbone.positions.weight[...].at[20, 3].set(np.nan)
    result = jf.Encoder(with_weights(model, {"backbone.positions.weight": table})).encode(rows, pooling=pooling)
    spoilt = np.array([len(row) > 20 for row in rows])
    assert np.isnan(result[spoilt]).all()
    np.testing.assert_array_equal(result[~spoilt], clean[~spoilt])


@pytest.mark.sweep(but="True-xla")
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("training", [False, True])
def test_a_long_row_needs_no_array_of_its_length_squared(checkpoint, implementation, training):
    length = 8192
    model = jf.load(checkpoint("bert", None).folder, implementation=implementation)

    def total(model, ids, positions):
        key = jax.random.key(0) if training else None
        return model(ids, position_ids=positions, key=key).last_hidden_state.sum()

    row = jax.ShapeDtypeStruct((1, length), np.int32)
    compiled = jax.jit(jax.grad(total) if training else total).lower(model, row, row).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length**2  # The scores of one of its four heads.
