"""The four primitives: one suite for XLA and Pallas."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxformers import kernels
from tests.kernels.cases import normal
from tests.tiny import assert_close

eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture(params=["xla", "pallas"])
def ops(request):
    """The primitives on one back end."""
    if request.param == "pallas":
        request.getfixturevalue("pallas")
    bound = {name: functools.partial(getattr(kernels, name), implementation=request.param) for name in kernels.__all__}
    return types.SimpleNamespace(**bound)


@eager_and_jitted
def test_ctranslate2s_published_cases(ops, wrap):
    assert wrap(ops.strided_fill)(np.zeros((3, 2)), 1, 2, 3).tolist() == [[1, 0], [1, 0], [1, 0]]
    assert wrap(ops.indexed_fill)(np.zeros(6), 1, [0, 2, 5]).tolist() == [1, 0, 1, 0, 0, 1]
    x = np.array([0.6, 0.2, -1.2, 0.1, 0.3, 0.5, -1.3, 0.2], np.float32)
    assert_close(wrap(ops.logsumexp)(x), 2.1908040046691895, 1e-6)
    penalized = wrap(ops.penalize_previous_tokens)(x.reshape(2, 4), [[2, 2], [1, 2]], 1.2)
    assert_close(penalized, [[0.6, 0.2, -1.44, 0.1], [0.3, 0.41666667, -1.56, 0.2]], 1e-6)


def test_fills_keep_shape_and_type_and_may_do_nothing(ops):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert ops.strided_fill(x, 9, 2, 2).tolist() == [[9, 1, 9], [3, 4, 5]]
    assert ops.indexed_fill(x, 9, [4, 4]).tolist() == [[0, 1, 2], [3, 9, 5]]
    for unchanged in (ops.strided_fill(x, 9, 1, 0), ops.indexed_fill(x, 9, [])):
        assert unchanged.dtype == np.int32 and unchanged.tolist() == x.tolist()


def test_under_jit_an_index_out_of_range_writes_nowhere(ops):
    assert jax.jit(ops.indexed_fill)(np.zeros(3), 1, np.array([-1, 3, 1])).tolist() == [0, 1, 0]
    scores = jax.jit(ops.penalize_previous_tokens)(np.ones((1, 3)), np.array([[-1, 3]]), 2.0)
    assert scores.tolist() == [[1, 1, 1]]


def test_logsumexp_on_any_axis_and_extreme_values(ops):
    x = np.random.default_rng(0).normal(0, 300, (4, 5)).astype(np.float32)
    x[0], x[1, 1] = -np.inf, -np.inf
    for axis in (0, -1):
        np.testing.assert_allclose(ops.logsumexp(x, axis), scipy.special.logsumexp(x, axis), rtol=1e-6)
    assert_close(ops.logsumexp(np.zeros(70000, np.float16)), np.log(70000), 1e-5)


def test_penalty_counts_token_zero_but_not_padding(ops):
    scores = ops.penalize_previous_tokens(np.full((2, 2), 4.0), [[0, 1], [-100, 1]], 2, mask=[[1, 0], [0, 1]])
    assert scores.tolist() == [[2, 4], [4, 2]]


@pytest.mark.sweep(but="129")
@pytest.mark.parametrize("length", [1, 127, 129, 2500])
def test_any_length_under_vmap(ops, length):
    rng = np.random.default_rng(length)
    x, ids = normal(rng, 2, length), rng.integers(0, length, (2, 5))
    ids[:, 0], ids[:, 1] = length - 1, ids[:, 2]
    named = (np.arange(length)[:, None] == ids[:, None]).any(-1)
    count = -(-length // 3)
    strided = x.copy()
    strided[0, ::3], strided[1, :count] = 7, 7

    assert_close(jax.vmap(ops.strided_fill, (0, None, 0, None))(x, 7, np.array([3, 1]), count), strided, 0)
    assert_close(jax.vmap(ops.indexed_fill, (0, None, 0))(x, 7, ids), np.where(named, 7, x), 0)
    assert_close(jax.vmap(ops.logsumexp)(x), scipy.special.logsumexp(x.astype(float), -1), 2e-6)
    penalized = jax.vmap(ops.penalize_previous_tokens, (0, 0, None))(x, ids, 2.0)
    assert_close(penalized, np.where(named, np.where(x < 0, x * 2, x / 2), x), 0)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16"])
def test_narrow_types(ops, dtype):
    x = jnp.zeros(3, dtype)
    for filled in (ops.strided_fill(x, 1, 2, 2), ops.indexed_fill(x, 1, [2, 0])):
        assert filled.dtype == dtype and filled.tolist() == [1, 0, 1]
    assert ops.penalize_previous_tokens(~x if dtype == "bool" else x + 1, [1], 2).tolist() == [1, 0.5, 1]


def test_gradients(ops):
    x = np.array([1, -2, 3], np.float32)
    assert jax.grad(lambda x: ops.strided_fill(x, 0, 2, 2).sum())(x).tolist() == [0, 1, 0]
    assert jax.grad(lambda value: ops.indexed_fill(x, value, [0, 1]).sum())(1.0) == 2
    assert jax.grad(lambda x: ops.penalize_previous_tokens(x, [0, 1], 2).sum())(x).tolist() == [0.5, 2, 1]
    assert_close(jax.grad(ops.logsumexp)(x), scipy.special.softmax(x), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.strided_fill(np.zeros(6), 1, 2, 4), "count=4.*at most 3"),
        (lambda: kernels.strided_fill(np.zeros(6), 1, 0, 1), "stride=0"),
        (lambda: kernels.indexed_fill(np.zeros(6), 1, [6]), "holds 6.*0 to 5"),
        (lambda: kernels.indexed_fill(np.zeros(6), 1, [2**32]), "holds 4294967296"),
        (lambda: kernels.indexed_fill(np.zeros(6), 1, [0.5]), "integers"),
        (lambda: kernels.logsumexp(np.zeros(6), 1), "axis=1"),
        (lambda: kernels.penalize_previous_tokens(np.zeros((1, 4)), [[4]], 2), "holds 4.*0 to 3"),
        (lambda: kernels.penalize_previous_tokens(np.zeros((1, 4)), [[1]], 0), "penalty=0"),
        (lambda: kernels.penalize_previous_tokens(np.zeros((2, 4)), [[1]], 2), r"\(2, 4\)"),
        (lambda: kernels.logsumexp(np.zeros(6), implementation="native"), "no 'native' kernel"),
        (lambda: kernels.logsumexp(np.zeros(6), implementation="cuda"), "'cuda' is not supported"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
