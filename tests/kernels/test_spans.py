"""The spans of sorted keys that the fused kernels walk, against masks spelled out by loops."""

import numpy as np
import pytest

from jaxformers.kernels.gpu.attention import tiles_in_view
from jaxformers.kernels.gpu.spans import key_spans, sort_tokens
from tests.kernels.cases import attention_case, line_mask, visible_by_loops


def spans_of(mask):
    keys = sort_tokens(mask.key_rows, mask.key_indices)
    return np.asarray(keys.places), *map(np.asarray, key_spans(mask, keys))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 3}, {"causal": True, "window": 7, "start": 30}])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (50, 64), (90, 85)])
def test_a_span_holds_what_its_query_sees(queries, keys, options):
    mask = attention_case(np.random.default_rng(0), queries, keys, 1, 1, **options).operands[3]
    places, first, end = spans_of(mask)
    in_span = (first[..., None] <= np.arange(keys)) & (np.arange(keys) < end[..., None])
    assert np.array_equal(in_span, np.take_along_axis(visible_by_loops(mask), places[:, None], 2))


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
    found = tiles_in_view(
        *key_spans(mask := line_mask([rows], **options), sort_tokens(mask.key_rows, mask.key_indices))
    )
    assert [part[0].tolist() for part in found] == [firsts, counts]
