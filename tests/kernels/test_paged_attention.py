"""Attention through a page table, against attention worked out in NumPy on each whole sequence."""

import jax
import numpy as np
import pytest

from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap
from tests.kernels.cases import (
    all_cases,
    each_back_end,
    exact_average,
    exact_weights,
    line_mask,
    needs_native,
    normal,
    stale_pages,
)
from tests.tiny import assert_close

each_type = pytest.mark.parametrize("dtype", ["float32", "int16"])


@each_type
@pytest.mark.parametrize("name", ["paged", "paged-window"])
def test_the_reference_is_attention_within_each_sequence(name, dtype):
    case, found = all_cases()[f"{name}-{dtype}"]
    _, query, key, value, where, bias = case.operands
    mask = line_mask(where.starts, causal=True, window=case.options["window"])
    expected = exact_average(exact_weights(query, key, mask, case.options["scale"], bias), value)
    assert_close(found, expected, 1e-5 if dtype == "float32" else 5e-4)


def in_chunks(qkv, cuts, dtype, implementation, window=None):
    """One sequence's results, from a call for each stretch between the `cuts`. Every call has the same shape."""
    length = qkv.shape[1]
    table = np.random.default_rng(0).permutation(-(-length // PAGE_TOKENS)).astype(np.int32)
    pages, indices, found = stale_pages(len(table), 2, 16, dtype), np.arange(length, dtype=np.int32)[None], []
    for start, end in zip([0, *cuts], [*cuts, length], strict=True):
        own = table.copy()
        own[: max(start - (window or length) + 1, 0) // PAGE_TOKENS] = -1
        where = PageMap(own, np.where((start <= indices) & (indices < end), 0, -1).astype(np.int32), indices)
        options = {"scale": 0.25, "window": window, "implementation": implementation}
        heads, pages = paged_attention(pages, np.int32(0), qkv, qkv, qkv, where, **options)
        found.append(np.asarray(heads)[0, start:end])
    return np.concatenate(found)


@needs_native
@each_type
@pytest.mark.parametrize("window", [None, 600])
def test_the_native_result_has_the_same_bits_in_prefill_and_in_decoding(dtype, window):
    qkv, cuts = normal(np.random.default_rng(1), 1, 900, 2, 5, 16), [1, 16, 31, 128, 129, 700, 701, 703, 896, 897, 899]
    whole = in_chunks(qkv, [], dtype, "native", window)
    np.testing.assert_array_equal(in_chunks(qkv, cuts, dtype, "native", window), whole)


@each_type
@each_back_end
@pytest.mark.parametrize("part", [-2, -1], ids=["key", "value"])
def test_nan_reaches_only_the_queries_that_see_it(implementation, dtype, part):
    qkv = normal(np.random.default_rng(1), 1, 40, 2, 3, 16)
    qkv[0, 20, :, part, 3] = np.nan
    is_spoilt = np.isnan(in_chunks(qkv, [], dtype, implementation, window=9)).all((1, 2))
    assert np.flatnonzero(is_spoilt).tolist() == list(range(20, 29))


@needs_native
def test_a_table_that_points_outside_the_pool_is_clamped():
    qkv, wild = np.ones((1, 3, 2, 3, 16), np.float32), np.array([[5, 2**30, -7]], np.int32)
    where = PageMap(np.array([99, -99], np.int32), np.abs(wild), wild)
    pages = jax.tree.map(np.zeros_like, stale_pages(2, 2, 16, "float32"))
    assert np.isfinite(paged_attention(pages, np.int32(1), qkv, qkv, qkv, where, implementation="native")[0]).all()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no such layer"):
        jax.block_until_ready(paged_attention(pages, np.int32(2), qkv, qkv, qkv, where, implementation="native"))
