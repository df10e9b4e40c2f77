"""Products on a card: one suite for XLA's and the Pallas kernels, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

from jaxformers.kernels.linear import linear
from jaxformers.kernels.matrices import quantized
from jaxformers.kernels.matrices.int4 import LEVELS, Int4Matrix, packed
from jaxformers.kernels.matrices.int8 import Int8Matrix
from tests.kernels.cases import normal

EXACT = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "silu": lambda x: x * scipy.special.expit(x),
}
each_back_end = pytest.mark.parametrize("implementation", ["xla", "pallas"])


@each_back_end
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation", "dtype", "result"),
    [
        (1, 1280, 24, "identity", "bfloat16", "float32"),
        (3, 192, 16, "gelu", "float16", "float16"),
        (70, 64, 8, "relu", "bfloat16", "bfloat16"),
        pytest.param(300, 256, 4096, "silu", "bfloat16", "float32", marks=pytest.mark.sweep),
        pytest.param(261, 256, 8, "silu", "bfloat16", "float32", marks=pytest.mark.slow),
    ],
)
def test_a_16_bit_product_on_xla_and_pallas(pallas, implementation, rows, inputs, outputs, activation, dtype, result):
    rng = np.random.default_rng(0)
    x, weight = (normal(rng, size, inputs).astype(jnp.dtype(dtype)) for size in (rows, outputs))
    bias, residual = normal(rng, outputs), normal(rng, rows, outputs) if result == "float32" else None
    found = linear(x, weight, bias, residual, activation=activation, dtype=result, implementation=implementation)
    sums = x.astype(float) @ weight.astype(float).T
    expected = EXACT[activation](sums + bias) + (0 if residual is None else residual)
    # Both the sums and the result may be rounded, each by half a unit in the last place.
    bound = (1.2 * np.abs(sums) + np.abs(expected)) * float(jnp.finfo(result).eps) / 2 + 1e-4
    assert found.dtype == result and (np.abs(np.asarray(found, float) - expected) <= bound).all()


def stored_matrix(rng, dtype, outputs, inputs):
    """With the float matrix that it stands for, worked out from its levels."""
    panels, blocks, halves = -(-outputs // 64), -(-inputs // 128), -(-inputs // 64)
    codes = rng.integers(0, 16 if dtype == "int4" else 256, (panels * 64, blocks * 128), np.uint8)
    if halves % 2:
        codes[:, -64:] = codes[:, -128:-64]
    scales = (np.exp(normal(rng, panels, blocks, 64)) / 1e4).astype(jnp.bfloat16 if dtype == "int4" else np.float32)
    rest = (scales, normal(rng, inputs), np.exp(normal(rng, inputs) / 2), normal(rng, outputs))
    if dtype == "int4":
        matrix, levels = Int4Matrix(packed(codes[:, : halves * 64]), *rest), LEVELS[codes]
    else:
        matrix = Int8Matrix(codes.reshape(panels, 64, blocks, 32, 4).transpose(0, 2, 3, 1, 4), *rest)
        levels = codes.astype(int) - 128
    scaled = levels.reshape(panels, 64, blocks, 128) * scales.astype(float).transpose(0, 2, 1)[..., None]
    return matrix, (scaled @ scipy.linalg.hadamard(128)).reshape(panels * 64, -1)[:outputs, :inputs] * matrix.gain


@each_back_end
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1152, 70), (9, 192, 64), pytest.param(70, 700, 5, marks=pytest.mark.slow)]
)
def test_a_quantized_product_on_xla_and_pallas(pallas, monkeypatch, implementation, dtype, rows, inputs, outputs):
    monkeypatch.setattr(quantized, "integer_product", quantized.widened_product)  # Which is what a card runs.
    rng = np.random.default_rng(0)
    matrix, weights = stored_matrix(rng, dtype, outputs, inputs)
    x, bias, residual = normal(rng, rows, inputs), normal(rng, outputs), normal(rng, rows, outputs)
    varying = (x - matrix.center) @ weights.T
    found = linear(x, matrix, bias, residual, implementation=implementation)
    error = np.asarray(found) - (varying + matrix.offset + bias + residual)
    assert np.linalg.norm(error) < 2**-8 * np.linalg.norm(varying)


def test_a_pallas_product_under_vmap_and_grad_and_beside_nan(pallas):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(-9, 9, (2, 2, 64)).astype(np.float32), rng.integers(-9, 9, (8, 64))
    run = functools.partial(linear, weight=weight.astype(jnp.bfloat16), implementation="pallas")
    np.testing.assert_array_equal(jax.grad(lambda x: run(x).sum())(x[0])[0], weight.sum(0))
    x[0, 0, 5] = np.nan
    np.testing.assert_array_equal(jax.vmap(run)(x), x @ weight.T)
