"""The forward passes on tiny checkpoints, against PyTorch and under JAX's transformations."""

import re

import chex
import jax
import numpy as np
import pytest

import jaxformers as jf
from tests.answers import recorded
from tests.resources import reference
from tests.stand_ins import state_of
from tests.tiny import DECODERS, VOCAB, WIDTH, WINDOW, assert_close, cosines, pad, random_rows, torch_outputs

each_model = pytest.mark.parametrize("model_type", ["bert", *DECODERS])
each_decoder = pytest.mark.parametrize("model_type", DECODERS)
ROWS = random_rows([9, 1, 5])
IDS, MASK = pad(ROWS)
REAL = MASK.astype(bool)


@pytest.mark.optimized
@each_model
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_matches_pytorch_with_given_positions_and_types(checkpoint, model_type, implementation):
    torch_model, folder = checkpoint(model_type)
    rng = np.random.default_rng(0)
    given = {"token_type_ids": rng.integers(0, 2, IDS.shape), "position_ids": rng.integers(0, WINDOW, IDS.shape)}
    given |= {"output_hidden_states": True, "output_attentions": True}
    expected = torch_outputs(torch_model, IDS, MASK, **given)
    out = jf.load(folder, implementation=implementation)(IDS, MASK, **given)
    assert_close(out.logits[REAL], expected["logits"][REAL])
    for ours, theirs in zip(out.hidden_states, expected["hidden_states"], strict=True):
        assert_close(ours[REAL], theirs[REAL])
    for ours, theirs in zip(out.attentions, expected["attentions"], strict=True):
        assert_close(ours.swapaxes(1, 2)[REAL], theirs.swapaxes(1, 2)[REAL])
    assert not out.logits[~REAL].any() and not out.last_hidden_state[~REAL].any()


@pytest.mark.optimized
@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_mask_that_fills_exactly_one_vector_register_compiles(checkpoint, model_type):
    torch_model, folder = checkpoint(model_type)
    ids, mask = pad(random_rows([8]))
    assert_close(jf.load(folder)(ids, mask).logits, torch_outputs(torch_model, ids, mask)["logits"])


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"hidden_act": "silu", "layer_norm_eps": 0.1}),
        ("gpt2", {"activation_function": "relu", "scale_attn_weights": False, "n_inner": None}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
        ("ctrl", {"layer_norm_epsilon": 0.1}),
    ],
)
def test_config_keys_that_change_the_maths_are_followed(checkpoint, model_type, config):
    torch_model, folder = checkpoint(model_type, **config)
    assert_close(jf.load(folder)(IDS, MASK).logits[REAL], torch_outputs(torch_model, IDS, MASK)["logits"][REAL])


@pytest.mark.sweep(but="float32-bert|bfloat16-gpt2|int8-ctrl")
@each_model
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_a_row_is_the_same_alone_padded_and_packed(checkpoint, model_type, dtype):
    torch_model, folder = checkpoint(model_type)
    model = jf.load(folder, dtype=dtype)
    expected = torch_outputs(torch_model.base_model, IDS, MASK)["last_hidden_state"][REAL]
    left_ids, left_mask = pad(ROWS, left=True)
    right = model(IDS, MASK).last_hidden_state
    assert model.dtype == dtype and right.dtype == np.float32
    assert cosines(right[REAL], expected).min() > 0.999
    tolerance = 1e-5 if dtype == "float32" else 0.05
    assert_close(model(left_ids, left_mask).last_hidden_state[left_mask == 1], right[REAL], tolerance)
    assert_close(model(ROWS[2]).last_hidden_state, right[2, :5], tolerance)
    assert_close(np.concatenate(jf.Encoder(model).encode(ROWS, pooling=None)), right[REAL], tolerance)


@each_decoder
def test_cached_logits_equal_pytorchs_uncached(checkpoint, model_type):
    torch_model, folder = checkpoint(model_type)
    model = jf.load(folder)
    ids, mask = pad(ROWS, left=True)
    cache, pieces = model.init_cache(3, 9), []
    for part in (slice(0, 6), slice(6, 7), slice(7, 8), slice(8, 9)):
        out = model(ids[:, part], mask[:, part], cache=cache)
        cache = out.cache
        pieces.append(out.logits)
    assert_close(np.concatenate(pieces, 1)[mask == 1], torch_outputs(torch_model, IDS, MASK)["logits"][REAL])
    with pytest.raises(ValueError, match="10 tokens, but the cache holds 9"):
        model(ids[:, -1:], cache=cache)
    logits = jax.jit(lambda model, cache: model(ids[:, -1:], cache=cache).logits)(model, cache)
    assert np.isnan(logits[0]).all() and np.isfinite(logits[1:]).all()


@recorded
def word_table_gradient(model, ids):
    torch = reference("torch")
    loss = model(torch.tensor(ids)).logits.square().mean()
    return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0].numpy()


@pytest.mark.sweep(but="bert")
@each_model
def test_jit_vmap_and_grad_take_the_model_as_an_argument(checkpoint, model_type):
    torch_model, folder = checkpoint(model_type)
    model = jf.load(folder)
    ids = np.array(random_rows([6, 6]))
    expected = torch_outputs(torch_model, ids)["logits"]
    assert_close(jax.vmap(lambda m, row: m(row).logits, (None, 0))(model, ids), expected)
    assert_close(jax.jit(model)(ids).logits, expected)

    slope = word_table_gradient(torch_model, ids)
    grads = jax.jit(jax.grad(lambda m: (m(ids).logits ** 2).mean()))(model)
    assert_close(grads.backbone.words.weight[...], slope, 1e-3 * np.abs(slope).max())


def test_new_weights_of_the_same_shapes_compile_nothing(checkpoint):
    folder = checkpoint("bert").folder
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda model: model(IDS).logits, n=1))
    assert not np.allclose(run(jf.load(folder)), run(jax.tree.map(lambda x: x / 2, jf.load(folder))))


def test_a_fully_masked_row_is_zero_and_leaves_gradients_finite(checkpoint):
    model = jf.load(checkpoint("bert", None).folder)
    mask = MASK * [[1], [0], [1]]
    out = model(np.where(mask, IDS, -100), mask)
    assert not out.last_hidden_state[1].any() and np.isfinite(out.pooler_output).all()
    assert_close(out.last_hidden_state[::2], model(IDS, MASK).last_hidden_state[::2], 1e-6)
    chex.assert_tree_all_finite(jax.jit(jax.grad(lambda m: m(IDS, mask).pooler_output.sum()))(model))


def test_embeddings_stand_in_for_ids_and_a_key_turns_dropout_on(checkpoint):
    torch_model, folder = checkpoint("ctrl")
    model = jf.load(folder)
    embeds = state_of(torch_model)["transformer.w.weight"][IDS]
    assert_close(model(inputs_embeds=embeds).logits, torch_outputs(torch_model, IDS)["logits"])
    first, again, other = (model(IDS, key=jax.random.key(seed)).logits for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[1, VOCAB]]}, f"holds {VOCAB}, but the vocabulary size is {VOCAB}"),
        ({"input_ids": [[1, -1]]}, "holds -1"),
        ({"input_ids": [[2**32 + 1]]}, "holds 4294967297"),
        ({"input_ids": [[1]], "token_type_ids": [[2]]}, "holds 2, but the number of segments is 2"),
        ({"input_ids": [[1]], "position_ids": [[WINDOW]]}, f"position_ids holds {WINDOW}"),
        ({"input_ids": [[1] * (WINDOW + 1)]}, f"{WINDOW + 1} tokens.*limit is {WINDOW}"),
        ({"input_ids": [[1.5]]}, "integers"),
        ({"input_ids": [[1], [1, 2]]}, "differ in length"),
        ({"input_ids": [[]]}, "at least 1"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, r"shape \(1, 1\)"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -1e4]]}, "holds -10000"),
        ({"inputs_embeds": np.zeros((1, 2, 3))}, f"length, {WIDTH}"),
        ({}, "either input_ids or inputs_embeds"),
    ],
)
def test_bad_input_names_the_value_and_the_limit(checkpoint, inputs, message):
    with pytest.raises(ValueError, match=message):
        jf.load(checkpoint("bert").folder)(**inputs)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_under_jit_a_bad_row_is_nan(checkpoint, dtype):
    model = jf.load(checkpoint("bert").folder, dtype=dtype)
    ids, types, mask = np.ones((3, 5, WINDOW + 1), np.int32)
    mask[:4, 0] = 0  # The last row has one token too many.
    ids[1, 3], ids[2, 3], types[3, 3] = VOCAB, -1, 2
    logits = jax.jit(lambda m, *inputs: m(*inputs).logits)(model, ids, mask, types)
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1:, 1:]).all()


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_step_never_widens_a_matrix(checkpoint, dtype):
    if jf.kernels.cpu.library.why_unavailable():
        pytest.skip("the native kernels are not built")
    model = jf.load(checkpoint("gpt2", n_inner=72).folder, dtype=dtype)
    step = jax.jit(lambda m, ids, cache: m(ids, cache=cache).logits)
    text = step.lower(model, IDS[:1, :1], model.init_cache(1, 8)).compile().as_text()
    text = text[text.index("ENTRY") :]  # Only these arrays exist in memory; a fusion's inner ones do not.
    assert f"f16[{VOCAB},{WIDTH}]" in text
    assert not re.search(rf"f32\[({VOCAB}|72|{3 * WIDTH}),{WIDTH}\]", text)
