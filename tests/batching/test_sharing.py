"""Calls that threads make at once on one runner."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxformers as jf
from jaxformers.batching.sharing import Cancelled
from jaxformers.runners import runner
from tests.compiles import compiled_programs
from tests.tiny import VOCAB, WINDOW, assert_close, random_rows, torch_outputs

ROWS = random_rows([9, 3, 12, 5, 7, 4])


@pytest.fixture(scope="module")
def bert(checkpoint):
    return checkpoint("bert", None)


@pytest.fixture(scope="module")
def encoder(bert):
    return jf.Encoder(bert.folder)


def expected(bert, row, pooling="first"):
    states = torch_outputs(bert.torch, [row])["last_hidden_state"][0]
    return states[0] if pooling == "first" else states.mean(0)


def behind_a_running_call(encoder, monkeypatch, calls, before_release=lambda: None, fault=lambda rows: None):
    """The futures of `calls`, which all queue while one call runs, and the sizes of the batches that follow it."""
    sizes, is_running, may_end, run_rows = [], threading.Event(), threading.Event(), runner.run_rows

    def held(program, rows, *others, **options):
        if is_running.is_set():
            sizes.append(len(rows.lengths))
            fault(rows)
        is_running.set()
        assert may_end.wait(60)
        return run_rows(program, rows, *others, **options)

    monkeypatch.setattr(runner, "run_rows", held)
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(encoder.encode, ROWS[0])
        is_running.wait()
        futures = []
        for call in calls:
            queued = len(encoder._batches._queue)
            futures.append(pool.submit(call))
            while len(encoder._batches._queue) == queued and not futures[-1].done():
                time.sleep(0.001)
        before_release()
        may_end.set()
    return futures, sizes


@pytest.mark.slow
def test_waiting_calls_of_one_kind_share_a_batch(bert, encoder, monkeypatch):
    poolings = ["first", "mean", "first", "first", "mean", "first"]
    calls = [lambda row=row, how=how: encoder.encode(row, pooling=how) for row, how in zip(ROWS, poolings, strict=True)]
    futures, sizes = behind_a_running_call(encoder, monkeypatch, calls)
    for future, row, pooling in zip(futures, ROWS, poolings, strict=True):
        assert_close(future.result(), expected(bert, row, pooling))
    assert sizes == [4, 2]


@pytest.mark.slow
def test_a_bad_or_cancelled_call_harms_no_other(bert, encoder, monkeypatch):
    gone = threading.Event()
    calls = [
        lambda: runner.for_client(encoder, runner.Client(gone.is_set)).encode(ROWS[0]),
        lambda: encoder.encode([VOCAB]),
        lambda: encoder.encode(ROWS[1:3]),
    ]
    (cancelled, bad, good), sizes = behind_a_running_call(encoder, monkeypatch, calls, gone.set)
    assert isinstance(cancelled.exception(), Cancelled) and isinstance(bad.exception(), jf.InputError)
    assert_close(good.result(), [expected(bert, row) for row in ROWS[1:3]])
    assert sizes == [2]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_batch_that_fails_is_run_again_call_by_call(bert, encoder, monkeypatch, error):
    def fault(rows):
        if len(ROWS[0]) in rows.lengths:
            raise error

    calls = [lambda row=row: encoder.encode(row) for row in ROWS[:3]]
    (failed, *others), _ = behind_a_running_call(encoder, monkeypatch, calls, fault=fault)
    assert isinstance(failed.exception(), error)
    assert_close([future.result() for future in others], [expected(bert, row) for row in ROWS[1:3]])


def test_a_copy_of_a_runner_works(bert):
    assert_close(copy.deepcopy(jf.Encoder(jf.load(bert.folder))).encode(ROWS[0]), expected(bert, ROWS[0]))


@pytest.mark.sweep(but="^embed")
@pytest.mark.filterwarnings("ignore::jaxformers.errors.TextsCut")
@pytest.mark.parametrize(
    ("make", "head", "use"),
    [
        (
            lambda folder: jf.Embedder(folder, pooling="mean"),
            None,
            lambda embedder, texts: embedder.embed(texts, dimensions=len(texts) % 9 + 1, normalize=True),
        ),
        (jf.Classifier, "sequence-classification", lambda it, texts: (it.classify(texts), it.classify(texts, texts))),
        (jf.Tagger, "token-classification", lambda tagger, texts: tagger.tag(texts)),
        (jf.MaskFiller, "masked-lm", lambda filler, texts: filler.fill([f"{text[:80]} [MASK]" for text in texts])),
    ],
    ids=["embed", "classify", "tag", "fill"],
)
def test_after_warming_up_no_call_compiles(checkpoint, make, head, use):
    warm = make(checkpoint("bert", head, num_hidden_layers=1).folder)
    warm.warm_up()
    with compiled_programs() as compiled:
        for count in (1, 2, 5, 17, 60):
            for words in (1, 20, WINDOW):
                use(warm, ["a " * words] * count)
    assert not compiled
