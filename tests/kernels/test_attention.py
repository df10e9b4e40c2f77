"""Float32 attention and its mask, on both CPU back ends, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest

from jaxformers.kernels.attention import attention
from jaxformers.kernels.attention_xla import split_joined
from tests.kernels.cases import (
    all_cases,
    attention_case,
    each_back_end,
    exact_average,
    exact_weights,
    line_mask,
    normal,
    visible_by_loops,
)
from tests.tiny import assert_close


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_reference_follows_the_definition_in_every_shared_case():
    cases = {name: pair for name, pair in all_cases().items() if pair[0].kernel is attention}
    assert len(cases) > 10
    for case, result in cases.values():
        *given, mask, bias = case.operands
        q, k, v = (np.asarray(split_joined(x)[part]) if x.ndim == 5 else x for part, x in enumerate(given))
        assert_close(result, exact_average(exact_weights(q, k, mask, case.options["scale"], bias), v), 1e-5)


@pytest.mark.parametrize(("causal", "expected"), [(True, [2, 3, 4]), (False, [2, 3, 4, 5, 6])])
def test_a_window_is_measured_within_the_row(causal, expected):
    mask = line_mask([[0, 0, 1, 1, 1, 1, 1, 1]], causal=causal, window=3)
    np.testing.assert_array_equal(mask.dense(), visible_by_loops(mask))
    assert np.flatnonzero(mask.dense()[0, 4]).tolist() == expected


@each_back_end
@pytest.mark.parametrize("queries", [2, 40])
def test_huge_scores_and_queries_that_see_nothing(implementation, queries, rng):
    q, k, v, mask, _ = attention_case(rng, queries, 40, 2, 16).operands
    q, k = np.round(q * 300), np.round(k * 300)
    run = functools.partial(attention, scale=0.25, implementation=implementation)
    assert np.einsum("bqhd,bkhd->bhqk", q, k).max() / 4 > np.finfo(np.float16).max
    assert_close(run(q, k, v, mask), exact_average(exact_weights(q, k, mask, 0.25), v), 1e-5)
    assert np.isfinite(jax.grad(lambda q: run(q, k, v, mask).sum())(q)).all()


@each_back_end
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(implementation, bad, rng):
    rows = np.array([0, 1, 1, 2, 3, 3, 3, 3, 3, 3, 3, -1])
    (q, k, v), mask = normal(rng, 3, 1, len(rows), 2, 8), line_mask([rows])
    expected = exact_average(exact_weights(q, k, mask, 0.25), v)
    v[0, [1, -1]] = bad
    result = np.asarray(attention(q, k, v, mask, scale=0.25, implementation=implementation))
    assert_close(result[0, rows != 1], expected[0, rows != 1], 1e-5)
    assert not np.isfinite(result[0, rows == 1]).any()


@each_back_end
@pytest.mark.parametrize("options", [{"causal": True}, {"window": 9}])
def test_long_rows_and_their_gradient(implementation, options, rng):
    # The hole sets the keys of one window far apart.
    mask = line_mask([[0] * 300 + [-1] * 200 + [0] * 530 + [1] * 53], **options)
    q, slope = normal(rng, 2, 1, 1083, 2, 4)
    k, v = normal(rng, 2, 1, 1083, 1, 4)
    weights = exact_weights(q, k, mask, 0.5)
    run = functools.partial(attention, scale=0.5, implementation=implementation)
    assert_close(run(q, k, v, mask), exact_average(weights, v), 1e-5)
    gradient = jax.jit(jax.grad(lambda v: (run(q, k, v, mask) * slope).sum()))(v)
    assert_close(gradient[:, :, 0], np.einsum("bhqk,bqhd->bkd", weights, slope), 1e-4)
