from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxformers.batching.packing import pack
from jaxformers.batching.rows import Rows, ranks
from jaxformers.batching.running import chunks, prefetch, run_rows


def numbered(lengths):
    lengths = np.array(lengths, np.int64)
    return Rows(lengths, np.arange(lengths.sum(), dtype=np.int32) + 1, None, ranks(lengths))


@given(st.data(), st.sampled_from([5, 317, 512, 1024]))
def test_every_row_comes_back_and_no_line_passes_the_limit(data, limit):
    rows = numbered(data.draw(st.lists(st.integers(0, limit), max_size=40)))
    results = run_rows(lambda packed: packed.ids, rows, limit, per_token=True)
    assert [len(row) for row in results] == rows.lengths.tolist()
    assert [token for row in results for token in row] == rows.ids.tolist()
    for packed, members, _ in pack(rows, limit):
        assert packed.ids.shape[1] <= limit and len(members) <= packed.row_count


def test_padding_is_a_few_percent():
    rows = numbered(np.random.default_rng(0).integers(4, 257, 1000))
    assert sum(batch.packed.ids.size for batch in pack(rows, 256)) < 1.03 * len(rows.ids)
    assert [batch.packed.ids.shape for batch in pack(numbered([25] * 16), 512)] == [(1, 416)]


def test_an_accelerator_gets_large_batches_of_lines_that_are_not_full(monkeypatch):
    monkeypatch.setattr("jaxformers.batching.packing.on_accelerator", lambda: True)
    shapes = [batch.packed.ids.shape for batch in pack(numbered([300] * 72 + [1000] * 20), 1024)]
    assert shapes == [(16, 1024), (4, 1024), (32, 320), (32, 320), (8, 320)]


@given(st.lists(st.integers(1, 2000), max_size=30), st.sampled_from([1, 4]), st.booleans())
def test_a_batch_that_promises_one_row_a_line_keeps_it(lengths, shards, accelerator):
    with mock.patch("jaxformers.batching.packing.on_accelerator", lambda: accelerator):
        batches = list(pack(numbered(lengths), 2000, shards=shards))
    assert sorted(member for batch in batches for member in batch.members) == list(range(len(lengths)))
    for packed, _, _ in batches:
        assert not packed.tokens().one_row or all(len(set(line[line >= 0])) <= 1 for line in packed.rows)


def test_prefetch_keeps_order_and_reads_one_ahead():
    read = []
    results = prefetch(lambda x: x * 2, (read.append(x) or x for x in range(5)))
    assert next(results) == 0 and read == [0, 1]
    assert list(results) == [2, 4, 6, 8] and list(prefetch(str, [])) == []


def test_chunks_close_on_size_or_count():
    assert list(chunks(["aaaa", "b", "c", "d", "e"], len, 4, 3)) == [["aaaa"], ["b", "c", "d"], ["e"]]


def test_a_long_list_of_short_rows_has_one_shape():
    for seed in range(5):
        rows = numbered(np.random.default_rng(seed).integers(4, 30, 2000))
        assert {batch.packed.ids.shape for batch in pack(rows, 512)} == {(1, 512)}
