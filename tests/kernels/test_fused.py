"""Layer norm and 16-bit attention: one suite for XLA, Pallas and cuDNN, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxformers.kernels.attention import attention
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.norm import layer_norm
from tests.kernels.cases import normal
from tests.tiny import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(2)


@pytest.fixture(params=["xla", "pallas"])
def implementation(request, pallas):
    return request.param


def exact_norm(x, scale, bias):
    x = x.astype(float)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


@pytest.mark.parametrize("width", [1, 127, 129, 768])
def test_layer_norm_of_a_sum(implementation, width, rng):
    (x, residual), (scale, bias) = normal(rng, 2, 1, 3, width), normal(rng, 2, width)
    y = layer_norm(x, scale, bias, residual, epsilon=1e-5, implementation=implementation)
    assert_close(y, exact_norm(x + residual, scale, bias), 1e-5)


def test_layer_norm_with_a_huge_mean_under_vmap_and_grad(implementation, rng):
    x, scale, bias = normal(rng, 2, 1, 200), normal(rng, 200), normal(rng, 200)
    run = functools.partial(layer_norm, x[0], scale, epsilon=1e-5, implementation=implementation)
    mapped = jax.vmap(lambda x: layer_norm(x, scale, bias, epsilon=1e-5, implementation=implementation))
    assert_close(mapped(x + 2000), exact_norm(x + 2000, scale, bias))
    assert_close(jax.grad(lambda bias: (run(bias) ** 2).sum())(bias), 2 * exact_norm(x[0, 0], scale, bias), 1e-5)


def masks(length):
    """A row that is bidirectional and padded, one that is causal, and one that is packed, with a blind query."""
    place = np.arange(length)
    padded = np.broadcast_to(place <= length * 2 // 3, (length, length))
    packed = (place[:, None] // 64 == place // 64) & (place[:, None] % 64 // 40 == place % 64 // 40)
    packed[0] = False
    return np.stack([padded, place[:, None] >= place, packed])


def operands(rng, visible, heads, depth, dtype):
    """Already rounded to `dtype`, so that only the rounding of the weights is left as error."""
    batch, queries, keys = visible.shape
    drawn = (normal(rng, batch, length, heads, depth) for length in (queries, keys, keys))
    return (*(x.astype(jnp.dtype(dtype)).astype(np.float32) for x in drawn), visible)


def assert_attends(actual, q, k, v, visible, dtype, roundings=1):
    scores = np.where(visible[:, None], np.einsum("bqhd,bkhd->bhqk", q, k, dtype=float) / 4, -1e300)
    weights = scipy.special.softmax(scores, -1) * visible.any(-1)[:, None, :, None]
    expected, sizes = (np.einsum("bhqk,bkhd->bqhd", weights, x) for x in (v, np.abs(v)))
    # A rounding moves each weight by at most half a unit in its last place.
    bound = sizes * (roundings * float(jnp.finfo(dtype).eps) / 2 + 1e-5)
    assert actual.shape == expected.shape and (np.abs(np.asarray(actual) - expected) <= bound).all()


@pytest.mark.parametrize(
    ("length", "heads", "depth", "dtype"),
    [(1, 2, 64, "bfloat16"), (127, 2, 20, "float16"), (129, 1, 80, "bfloat16")],
)
def test_attention_padded_causal_and_packed(implementation, length, heads, depth, dtype, rng):
    given = operands(rng, masks(length), heads, depth, dtype)
    assert_attends(attention(*given, scale=0.25, dtype=dtype, implementation=implementation), *given, dtype)


def test_attention_over_a_cache_with_huge_scores_and_a_fully_masked_row(implementation, rng):
    visible = rng.random((2, 3, 330)) < 0.5
    visible[0, :, :70], visible[0, 0, :200], visible[1] = False, False, False
    q, k, v, _ = operands(rng, visible, 1, 16, "float16")
    q, k = np.round(q * 300), np.round(k * 300)
    assert np.einsum("bqhd,bkhd->bhqk", q, k).max() / 4 > np.finfo(np.float16).max
    run = functools.partial(attention, scale=0.25, dtype="float16", implementation=implementation)
    assert_attends(run(q, k, v, visible), q, k, v, visible, "float16")
    assert np.isfinite(jax.grad(lambda q: run(q, k, v, visible).sum())(q)).all()


def test_attention_under_vmap_and_grad(implementation, rng):
    q, k, v, visible = operands(rng, np.stack([np.tri(5, dtype=bool)] * 2), 1, 8, "bfloat16")
    run = functools.partial(attention, scale=0.25, dtype="bfloat16", implementation=implementation)
    mapped = jax.vmap(run, (0, 0, 0, None))(q[:, None], k[:, None], v[:, None], visible[:1])
    assert_attends(mapped[:, 0], q, k, v, visible, "bfloat16")
    # The weights of each of the five queries sum to one.
    assert_close(jax.grad(lambda v: run(q, k, v, visible).sum())(v).sum(1), np.full((2, 1, 8), 5), 1e-5)


@pytest.mark.parametrize("length", [17, 127, 129])
def test_cudnn_attention(on_card, length, rng):
    """Without a card this checks our padding, masking and mapping around a stand-in for cuDNN."""
    given = operands(rng, masks(length), 2, 64, "bfloat16")
    run = jax.jit(jax.vmap(functools.partial(cudnn.attention, scale=0.25, dtype="bfloat16")))
    assert_attends(run(*(x[None] for x in given))[0], *given, "bfloat16", roundings=2)  # Its result is bfloat16 too.
