import jax
import numpy as np
import pytest
import scipy.special

from jaxformers import kernels
from tests.tiny import assert_close

eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_and_jitted
def test_ctranslate2s_published_cases(wrap):
    assert wrap(kernels.strided_fill)(np.zeros((3, 2)), 1, 2, 3).tolist() == [[1, 0], [1, 0], [1, 0]]
    assert wrap(kernels.indexed_fill)(np.zeros(6), 1, [0, 2, 5]).tolist() == [1, 0, 1, 0, 0, 1]
    x = np.array([0.6, 0.2, -1.2, 0.1, 0.3, 0.5, -1.3, 0.2], np.float32)
    assert_close(wrap(kernels.logsumexp)(x), 2.1908040046691895, 1e-6)
    penalized = wrap(kernels.penalize_previous_tokens)(x.reshape(2, 4), [[2, 2], [1, 2]], 1.2)
    assert_close(penalized, [[0.6, 0.2, -1.44, 0.1], [0.3, 0.41666667, -1.56, 0.2]], 1e-6)


def test_fills_keep_shape_and_type_and_may_do_nothing():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert kernels.strided_fill(x, 9, 2, 2).tolist() == [[9, 1, 9], [3, 4, 5]]
    assert kernels.indexed_fill(x, 9, [4, 4]).tolist() == [[0, 1, 2], [3, 9, 5]]
    for unchanged in (kernels.strided_fill(x, 9, 1, 0), kernels.indexed_fill(x, 9, [])):
        assert unchanged.dtype == np.int32 and unchanged.tolist() == x.tolist()


def test_under_jit_an_index_out_of_range_writes_nowhere():
    assert jax.jit(kernels.indexed_fill)(np.zeros(3), 1, np.array([-1, 3, 1])).tolist() == [0, 1, 0]
    scores = jax.jit(kernels.penalize_previous_tokens)(np.ones((1, 3)), np.array([[-1, 3]]), 2.0)
    assert scores.tolist() == [[1, 1, 1]]


def test_logsumexp_on_any_axis_and_extreme_values():
    x = np.random.default_rng(0).normal(0, 300, (4, 5)).astype(np.float32)
    x[0], x[1, 1] = -np.inf, -np.inf
    for axis in (0, -1):
        np.testing.assert_allclose(kernels.logsumexp(x, axis), scipy.special.logsumexp(x, axis), rtol=1e-6)
    assert_close(kernels.logsumexp(np.zeros(70000, np.float16)), np.log(70000), 1e-5)


def test_penalty_counts_token_zero_but_not_padding():
    scores = kernels.penalize_previous_tokens(np.full((2, 2), 4.0), [[0, 1], [-100, 1]], 2, mask=[[1, 0], [0, 1]])
    assert scores.tolist() == [[2, 4], [4, 2]]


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
