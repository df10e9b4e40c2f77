"""Norms and 16-bit attention, with and without pages: one suite for XLA, Pallas and cuDNN, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxformers.kernels.attention import attention
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.gpu.softmax import Softmax
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap
from tests.kernels.cases import attention_case, exact_average, exact_weights, line_mask, normal, paged_case, stale_pages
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


def test_an_rms_norm_in_16_bits(implementation, rng):
    x, scale = normal(rng, 3, 200), normal(rng, 200)
    y = layer_norm(x, scale, None, epsilon=1e-5, centres=False, dtype="bfloat16", implementation=implementation)
    expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * scale
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(y, float), expected, rtol=2**-8)


def test_layer_norm_with_a_huge_mean_under_vmap_and_grad(implementation, rng):
    x, scale, bias = normal(rng, 2, 1, 200), normal(rng, 200), normal(rng, 200)
    run = functools.partial(layer_norm, x[0], scale, epsilon=1e-5, implementation=implementation)
    mapped = jax.vmap(lambda x: layer_norm(x, scale, bias, epsilon=1e-5, implementation=implementation))
    assert_close(mapped(x + 2000), exact_norm(x + 2000, scale, bias))
    assert_close(jax.grad(lambda bias: (run(bias) ** 2).sum())(bias), 2 * exact_norm(x[0, 0], scale, bias), 1e-5)


def padded_and_packed(length, **options):
    """A line of one padded row, and one of several rows that starts with padding."""
    place = np.arange(length)
    packed = np.where(place > 0, place // 64 * 2 + place % 64 // 40, -1)
    return line_mask([np.where(place <= length * 2 // 3, 0, -1), packed], **options)


def operands(rng, mask, heads, kv_heads, depth, dtype):
    q = normal(rng, *mask.query_rows.shape, heads, depth)
    k, v = normal(rng, 2, *mask.key_rows.shape, kv_heads, depth)
    return (*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), mask)


def assert_attends(actual, q, k, v, mask, bias=None):
    weights = exact_weights(q, k, mask, 0.25, bias)
    expected, sizes = exact_average(weights, v), exact_average(weights, np.abs(v))
    # Rounding moves each weight by at most half a unit in its last place, and a fused kernel's result by another half.
    bound = sizes * (float(jnp.finfo(q.dtype).eps) + 1e-5)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    assert (np.abs(np.asarray(actual) - expected) <= bound).all()


@pytest.mark.sweep(but="129")
@pytest.mark.parametrize(
    ("length", "heads", "depth", "dtype", "causal"),
    [(1, (2, 2), 64, "bfloat16", False), (127, (2, 1), 20, "float16", False), (129, (1, 1), 80, "bfloat16", True)],
)
def test_attention_padded_causal_and_packed(implementation, length, heads, depth, dtype, causal, rng):
    given = operands(rng, padded_and_packed(length, causal=causal), *heads, depth, dtype)
    assert_attends(attention(*given, scale=0.25, implementation=implementation), *given)


@pytest.mark.slow(but="True-65")
@pytest.mark.parametrize(("causal", "window"), [(False, 1), (False, 30), (True, 64), (True, 65)])
def test_attention_with_windows_and_grouped_keys_in_packed_rows(implementation, causal, window, rng):
    rows = [[0] * 5 + [-1] * 2 + [0] * 3 + [2] * 140 + [1] * 20]
    given = operands(rng, line_mask(rows, causal=causal, window=window), 4, 2, 16, "bfloat16")
    assert_attends(attention(*given, scale=0.25, implementation=implementation), *given)


def test_attention_over_a_cache_with_huge_scores_and_a_fully_masked_row(implementation, rng):
    slots = np.tile(np.arange(330, dtype=np.int32), (2, 1))
    rows, indices = np.array([[0] * 3, [-1] * 3], np.int32), np.array([[329, 200, 230]] * 2, np.int32)
    mask = Mask(rows, indices, 0 * slots, slots, causal=True, window=130, cached=True)
    q, k, v, _ = operands(rng, mask, 1, 1, 16, "float16")
    q, k = np.round(q * 300), np.round(k * 300)
    assert np.einsum("bqhd,bkhd->bhqk", q, k, dtype=float).max() / 4 > np.finfo(np.float16).max
    run = functools.partial(attention, scale=0.25, implementation=implementation)
    assert_attends(run(q, k, v, mask), q, k, v, mask)
    assert np.isfinite(jax.grad(lambda q: run(q, k, v, mask).sum())(q)).all()


def test_attention_with_a_bias_from_joined_heads_in_interleaved_rows(implementation, rng):
    mask, bias = attention_case(rng, 70, 70, 1, 1, start=2).operands[3], 3 * normal(rng, 4, 19)
    qkv = normal(rng, 3, 70, 2, 4, 16).astype(jnp.bfloat16)
    found = attention(qkv, qkv, qkv, mask, bias, scale=0.25, implementation=implementation)
    assert_attends(found, qkv[:, :, :, :2].reshape(3, 70, 4, 16), qkv[:, :, :, 2], qkv[:, :, :, 3], mask, bias)


@pytest.mark.parametrize("back_end", ["xla", "pallas", "cudnn"])
@pytest.mark.parametrize(("part", "bad"), [(1, np.nan), (1, np.inf), (1, 1e30), (2, np.nan), (2, np.inf)])
def test_a_hidden_key_does_not_leak(pallas, back_end, part, bad, rng):
    rows = np.array([0] * 9 + [1] * 9 + [2] * 9 + [-1] * 3)
    given = operands(rng, line_mask([rows]), 2, 1, 16, "bfloat16")
    run = cudnn.by_pairs if back_end == "cudnn" else functools.partial(attention, implementation=back_end)
    clean = np.asarray(run(*given, scale=0.25))
    given[part][0, [12, -1], 0, 3] = bad
    spoilt = np.asarray(run(*given, scale=0.25))
    np.testing.assert_array_equal(spoilt[0, rows != 1], clean[0, rows != 1])
    assert np.isnan(spoilt[0, rows == 1]).all() or (part == 1 and not np.isnan(bad))


@pytest.mark.parametrize(
    ("lengths", "heads", "depth", "dtype", "window", "reach"),
    [
        ((1, 15, 16, 17, 70), (3, 1), 16, "bfloat16", None, None),
        pytest.param((33, 150), (2, 2), 48, "float16", 21, 9, marks=pytest.mark.slow),
        pytest.param((520,), (1, 1), 16, "bfloat16", None, None, marks=pytest.mark.sweep),
    ],
)
def test_paged_attention_of_whole_sequences(implementation, lengths, heads, depth, dtype, window, reach, rng):
    pages, *qkv, where, bias = paged_case(rng, lengths, *heads, depth, "float32", window, reach).operands
    pages, qkv = stale_pages(len(pages.stored), heads[1], depth, dtype), [x.astype(jnp.dtype(dtype)) for x in qkv]
    options = {"scale": 0.25, "window": window, "is_short": True, "implementation": implementation}
    found, _ = paged_attention(pages, np.int32(1), *qkv, where, bias, **options)
    assert_attends(found, *qkv, line_mask(where.starts, causal=True, window=window), bias)


@pytest.mark.parametrize("window", [None, 150])
def test_paged_attention_with_split_keys(implementation, window, rng):
    """The last tokens of a long and a short sequence, and padding. The window has given pages back."""
    qkv, rows = normal(rng, 1, 1106, 1, 6, 32).astype(jnp.bfloat16), np.array([[0] * 1100 + [69] * 5 + [-1]], np.int32)
    mask, last = line_mask(rows, causal=True, window=window), [1099, 1104, 1105]
    where = PageMap(
        rng.permutation(70).astype(np.int32), np.where(np.isin(range(1106), last), -1, rows), mask.key_indices
    )
    _, pages = paged_attention(
        stale_pages(70, 1, 32, "bfloat16"), np.int32(0), None, qkv, qkv, where, implementation="xla"
    )
    where.table[: 0 if window is None else (1100 - window) // PAGE_TOKENS] = -1
    where, new = PageMap(where.table, rows[:, last], where.indices[:, last]), qkv[:, last]
    options = {"scale": 0.25, "window": window, "implementation": implementation}
    found, _ = paged_attention(pages, np.int32(0), new, new, new, where, **options)
    mask = Mask(where.starts, where.indices, rows, mask.key_indices, causal=True, window=window)
    assert_attends(found, new[:, :, 0, :4], qkv[:, :, :, 4], qkv[:, :, :, 5], mask)


def test_pallas_reads_only_the_tiles_of_keys_that_a_decoding_token_sees(pallas, monkeypatch):
    """`make gpu-compile` counts on this, since no compiler can tell it. Each tile is made to add 1 to the result."""
    monkeypatch.setattr(Softmax, "add", lambda softmax, *tile: softmax._replace(total=softmax.total + 1))
    where = PageMap(np.arange(40, dtype=np.int32), *np.array([[[0, 1, 2, 3, -1]], [[0, 63, 64, 500, 9]]], np.int32))
    query, pages = np.zeros((1, 5, 4, 16), jnp.bfloat16), stale_pages(40, 1, 16, "bfloat16")
    run = functools.partial(paged_attention.__wrapped__, is_short=True, window=300, implementation="pallas")
    assert run(pages, np.int32(0), query, None, None, where)[0][0, :, 0, 0].tolist() == [1, 1, 2, 5, 0]


def test_attention_under_vmap_and_grad(implementation, rng):
    q, k, v, mask = operands(rng, line_mask([[0] * 5] * 2, causal=True), 1, 1, 8, "bfloat16")
    run = functools.partial(attention, scale=0.25, implementation=implementation)
    mapped = jax.vmap(run, (0, 0, 0, None))(q[:, None], k[:, None], v[:, None], line_mask([[0] * 5], causal=True))
    assert_attends(mapped[:, 0], q, k, v, mask)
    # The weights of each of the five queries sum to one, but for their rounding and the gradient's own.
    gradient = np.asarray(jax.grad(lambda v: run(q, k, v, mask).sum())(v), float)
    assert_close(gradient.sum(1), np.full((2, 1, 8), 5), 5 * float(jnp.finfo("bfloat16").eps))


@pytest.mark.parametrize("length", [17, 127, 129])
def test_cudnn_attention_in_packed_lines(on_card, length, rng):
    """Without a card this checks our padding, masking and mapping around a stand-in for cuDNN."""
    given = operands(rng, padded_and_packed(length, causal=length == 127), 4, 2, 64, "bfloat16")
    run = jax.jit(jax.vmap(functools.partial(cudnn.by_pairs, scale=0.25)))
    mapped = run(*jax.tree.map(lambda x: x[None], given))
    assert_attends(mapped[0], *given)


@pytest.mark.parametrize(
    ("dtype", "options"), [("bfloat16", {}), ("float16", {"causal": True}), ("bfloat16", {"causal": True, "window": 5})]
)
def test_cudnn_attention_by_lengths(on_card, dtype, options, rng):
    """Padding at the end, at the start, in holes and everywhere."""
    place = np.arange(45)
    rows = [np.where(real, 0, -1) for real in (place < 30, place > 11, place % 7 > 1, place < 0)]
    given = operands(rng, line_mask(rows, one_row=True, **options), 4, 2, 64, dtype)
    run = jax.jit(jax.vmap(functools.partial(cudnn.by_lengths, scale=0.25)))
    assert_attends(run(*jax.tree.map(lambda x: x[None], given))[0], *given)
