import jax
import numpy as np
import pytest

from jaxformers.kernels.highest import highest


@pytest.mark.parametrize(("vocab", "count"), [(1000, 1), (1024, 4), (1153, 8), (300, 8)])
def test_it_is_a_stable_sort_cut_short(vocab, count):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(5, vocab)).astype(np.float32)
    scores[1] = rng.integers(0, 300, vocab)  # Ties between blocks.
    scores[2, :-2] = scores[3] = -np.inf
    scores[4, 130:150] += 9
    expected = np.argsort(-scores, kind="stable")[:, :count]
    best, ids = jax.jit(highest, static_argnums=1)(scores, count)
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(best, np.take_along_axis(scores, expected, 1))
