"""The tiles of keys that the Pallas attention walks, against masks spelled out by loops."""

import numpy as np
import pytest

from jaxformers.kernels.gpu.attention import tiles_in_view
from tests.kernels.cases import attention_case, line_mask, visible_by_loops


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 3}, {"causal": True, "window": 7, "start": 30}])
def test_every_key_that_is_seen_is_walked(options):
    mask = attention_case(np.random.default_rng(0), 192, 320, 1, 1, **options).operands[3]
    first, count = (np.asarray(x)[..., None] for x in tiles_in_view(mask))
    is_seen = visible_by_loops(mask).reshape(3, 3, 64, 5, 64).any((2, 4))
    assert ((first <= np.arange(5)) & (np.arange(5) < first + count))[is_seen].all()


@pytest.mark.parametrize(
    ("rows", "options", "firsts", "counts"),
    [
        ([0] * 256, {}, [0, 0, 0, 0], [4, 4, 4, 4]),
        ([0] * 256, {"causal": True}, [0, 0, 0, 0], [1, 2, 3, 4]),
        ([0] * 256, {"window": 2}, [0, 0, 1, 2], [2, 3, 3, 2]),
        ([0] * 64 + [1] * 100 + [-1] * 92, {}, [0, 1, 1, 0], [1, 2, 2, 0]),
    ],
)
def test_hidden_tiles_are_skipped(rows, options, firsts, counts):
    found = tiles_in_view(line_mask([rows], **options))
    assert [part[0].tolist() for part in found] == [firsts, counts]
