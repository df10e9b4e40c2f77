"""The products, attention and layer norm: every back end against an independent calculation."""

import functools
import platform
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxformers.kernels.cpu import calls, library
from jaxformers.kernels.gating import gate
from jaxformers.kernels.linear import linear
from jaxformers.kernels.look_up import take_rows
from jaxformers.kernels.matrices.int8 import to_int8
from jaxformers.kernels.matrices.quantized import round_blocks, round_sets, to_blocks
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.rotary import Rotation, rotate_heads
from tests.kernels.cases import assert_matches, cases_for, each_back_end, needs_native, normal, product_on
from tests.tiny import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def matrices(rng):
    weight = normal(rng, 70, 200) / np.float32(14)
    return weight, to_int8(weight, normal(rng, 200), np.exp(normal(rng, 200) / 2))


@pytest.mark.skipif(not shutil.which("g++") or platform.machine() != "x86_64", reason="needs g++ on x86-64")
def test_with_a_compiler_the_install_built_the_kernels():
    assert library.why_unavailable() is None


@pytest.mark.parametrize("instruction_set", ["amx", "avx512_vnni", "avx_vnni", "avx2", "arm_dotprod"])
def test_each_instruction_set_matches_the_reference(instruction_set):
    if not library.select(instruction_set):
        pytest.skip(f"this CPU or build lacks {instruction_set}")
    try:
        for name, (case, expected) in cases_for(instruction_set).items():
            assert_matches(case.run("native"), expected, name, case)
    finally:
        library.select()


def test_rounding_by_sets_errs_no_more_than_by_blocks(rng):
    x = jnp.asarray(normal(rng, 64, 1024))
    by_sets, by_blocks = (
        np.square(rounded * scales[..., None] - to_blocks(x)).mean()
        for rounded, scales in (round_sets(x), round_blocks(x))
    )
    assert by_sets < by_blocks


@each_back_end
def test_activations_are_exact_over_the_whole_range(implementation):
    x = np.concatenate([np.linspace(-12, 12, 2001), [-1e4, 1e4, -1e15, 1e15]]).astype(np.float32)
    wide = x.astype(np.float64)
    exact = {
        "gelu": wide * scipy.special.ndtr(wide),
        "gelu_tanh": wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))),
        "silu": wide * scipy.special.expit(wide),
    }
    for activation, expected in exact.items():
        y = linear(x[:, None], np.ones((1, 1), np.float32), activation=activation, implementation=implementation)
        np.testing.assert_allclose(y[:, 0], expected, rtol=1e-6, atol=2e-6)


@each_back_end
def test_layer_norm_of_a_row_with_a_huge_mean(implementation, rng):
    x = normal(rng, 2, 768) + 2000
    ones, wide = np.ones(768, np.float32), x.astype(np.float64)
    expected = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    assert_close(layer_norm(x, ones, 0 * ones, epsilon=1e-12, implementation=implementation), expected)


@each_back_end
def test_int8_is_close_to_float_and_rows_stand_alone(implementation, matrices, rng):
    weight, matrix = matrices
    x = normal(rng, 5, 200)
    run = functools.partial(linear, weight=matrix, implementation=implementation)
    assert_close(run(x), x @ weight.T, 0.1)
    neighbours = x.copy()
    neighbours[1], neighbours[2], neighbours[3, 150] = 1e30, matrix.center, np.nan
    result = np.asarray(run(neighbours))
    np.testing.assert_array_equal(result[[0, 4]], np.asarray(run(x))[[0, 4]])
    assert_close(result[2], weight @ matrix.center, 1e-5)  # All zero once centred.
    assert np.isfinite(result[1]).all() and np.isnan(result[3]).all()


@each_back_end
def test_int8_hides_no_nan_at_a_real_models_width(implementation, rng):
    weight, x, zeros = normal(rng, 64, 768), normal(rng, 16, 768), np.zeros(768, np.float32)
    x[3, 5] = np.nan
    spoilt = np.isnan(linear(x, to_int8(weight, zeros, zeros + 1), implementation=implementation))
    assert spoilt[3].all() and spoilt.sum() == 64
    weight[7, 5] = np.nan
    assert np.isnan(to_int8(weight, zeros, zeros + 1).take_rows(np.array([6, 7]))).any(-1).tolist() == [False, True]


@needs_native
def test_the_live_rows_are_as_they_would_be_among_all(matrices, rng):
    x, ones = normal(rng, 40, 200), np.ones(200, np.float32)
    products = x @ matrices[0].T, product_on(library.select(), x, matrices[1])
    for weight, expected in zip(matrices, products, strict=True):
        assert_close(linear(x, weight, None, None, np.int32(3))[:3], expected[:3], 1e-4)
    expected = layer_norm(x, ones, ones, epsilon=1e-5, implementation="xla")
    assert_close(layer_norm(x, ones, ones, None, np.int32(17), epsilon=1e-5)[:17], expected[:17], 1e-5)


@each_back_end
def test_int8_rows_are_the_tables(implementation, matrices):
    weight, matrix = matrices
    ids, take = np.array([[0, 63], [64, 69]]), functools.partial(take_rows, matrix, implementation=implementation)
    assert_close(take(ids), weight[ids], 0.01)
    assert_close(jax.vmap(take)(ids), weight[ids], 0.01)


@each_back_end
def test_gating_and_rotating_follow_their_formulas(implementation, rng):
    x = normal(rng, 3, 2, 2, 5)
    gated = gate(x.reshape(3, 20), groups=2, activation="silu", implementation=implementation)
    assert_close(gated, (x[:, :, 0] * scipy.special.expit(x[:, :, 0]) * x[:, :, 1]).reshape(3, 10), 1e-5)

    qkv, angles, scales = normal(rng, 2, 3, 2, 4, 10), normal(rng, 2, 3, 4), normal(rng, 2, 10)
    expected = qkv.astype(float)
    heads = expected[:, :, :, :3]
    heads *= scales[[0, 0, 1]] / np.sqrt(np.square(heads).mean(-1, keepdims=True) + 0.1)
    turned = (heads[..., :4] + 1j * heads[..., 4:8]) * np.exp(1j * angles)[:, :, None, None]
    heads[..., :4], heads[..., 4:8] = turned.real, turned.imag
    rotation = Rotation(np.cos(angles), np.sin(angles))
    assert_close(rotate_heads(qkv, rotation, tuple(scales), epsilon=0.1, implementation=implementation), expected, 1e-5)


@each_back_end
def test_int8_under_vmap_and_grad(implementation, matrices, rng):
    matrix = matrices[1]
    rounded_weight = np.asarray(matrix.take_rows(np.arange(70)))
    x, slope = normal(rng, 3, 4, 200), normal(rng, 3, 4, 70)
    run = functools.partial(linear, implementation=implementation)
    expected = run(x, matrix)
    assert_close(jax.jit(jax.vmap(run, (0, None)))(x, matrix), expected, 1e-5)
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 3), matrix)
    assert_close(jax.vmap(run)(x, stacked), expected, 1e-5)
    assert_close(jax.grad(lambda x: (run(x, matrix) * slope).sum())(x), slope @ rounded_weight, 1e-4)


@needs_native
def test_the_kernel_is_chosen_when_lowering(matrices):
    def lowered(platform, **options):
        function = jax.jit(functools.partial(linear, **options))
        return (
            function.trace(np.zeros((2, 200), np.float32), matrices[1]).lower(lowering_platforms=(platform,)).as_text()
        )

    assert "jaxformers_int8" in lowered("cpu")
    assert not any(
        "jaxformers_int8" in text for text in (lowered("cuda"), lowered("tpu"), lowered("cpu", implementation="xla"))
    )


def _valid_calls():
    def zeros(*shape, dtype=np.float32):
        return np.zeros(shape, dtype)

    int8 = [zeros(1, 1, 32, 64, 4, dtype=np.uint8), zeros(1, 1, 64), zeros(8), zeros(8), zeros(4)]
    int4 = [zeros(1, 1, 8, 64, 4, dtype=np.uint8), zeros(1, 1, 64, dtype=jax.numpy.bfloat16), *int8[2:]]
    product, heads = {"activation": np.int32(0)}, [zeros(1, 2, 2, 3 * 4), *[zeros(1, 4, 2, 4)] * 2]
    mask = [zeros(*shape, dtype=np.int32) for shape in [(1, 2), (1, 2), (1, 4), (1, 4)]]
    masking = {"causal": np.bool_(True), "window": np.int32(0), "scale": np.float32(1), "coarse": np.bool_(False)}
    live = np.array([2], np.int32)
    norming = {
        "epsilon": np.float32(1),
        "centres": np.bool_(True),
        "offset": np.float32(0),
        "adds_after": np.bool_(False),
    }
    return [
        ("int8_product", (2, 4), [zeros(2, 8), live, zeros(4), zeros(2, 4), *int8], product),
        ("int4_product", (2, 4), [zeros(2, 8), live, zeros(4), zeros(2, 4), *int4], product),
        ("float_product", (2, 4), [zeros(2, 8), live, zeros(4), zeros(2, 4), zeros(4, 8)], product),
        ("attention", (1, 2, 2, 4), [*heads, *mask, zeros(2, 5)], masking),
        ("layer_norm", (2, 8), [zeros(2, 8), live, zeros(2, 8), zeros(8), zeros(8)], norming),
        ("gate", (2, 3, 4), [zeros(2, 3, 2, 4), live], product),
        (
            "rotate_heads",
            (2, 1, 3, 8),
            [zeros(2, 1, 3, 8), live, *[zeros(2, 4)] * 2, *[zeros(8)] * 2],
            {"epsilon": np.float32(1), "offset": np.float32(0)},
        ),
        ("int8_rows", (2, 8), [zeros(2, dtype=np.int32), *int8[:2], zeros(8)], {"outputs": np.int32(4)}),
    ]


@needs_native
@pytest.mark.parametrize(("target", "shape", "operands", "attributes"), _valid_calls(), ids=lambda x: str(x)[:14])
def test_every_wrong_shape_or_type_is_refused(target, shape, operands, attributes):
    calls._call(target, shape, *operands, **attributes).block_until_ready()
    wrong = [((shape[0] + 1, *shape[1:]), operands)]
    for index, operand in enumerate(operands):
        resized = np.tile(operand, 2) if operand.size == 1 else operand[..., :-1]  # An empty operand is one left out.
        for changed in (resized, operand.astype(np.int16), operand[None]):
            wrong.append((shape, [*operands[:index], changed, *operands[index + 1 :]]))
    for result, given in wrong:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT"):
            calls._call(target, result, *given, **attributes).block_until_ready()
