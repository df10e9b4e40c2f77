from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.batching.packing import pack
from jaxformers.batching.rows import make_rows
from jaxformers.runners import encoder as encoder_module
from tests.compiles import compiled_programs, equations
from tests.stand_ins import state_of
from tests.tiny import VOCAB, WIDTH, WINDOW, assert_close, random_rows, torch_outputs

ROWS = random_rows([WINDOW, 1, 7, 20, 20])
POOLINGS = {"first": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(0), "max": lambda x: x.max(0)}


@pytest.mark.slow(but="gpt2")
@pytest.mark.sweep(but="gpt2-False-last|bert-True-mean")
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(("model_type", "use_pooler"), [("bert", True), ("gpt2", False)])
def test_poolings_match_pytorch_row_by_row(checkpoint, model_type, use_pooler, pooling):
    torch_model, folder = checkpoint(model_type, None)
    rng = np.random.default_rng(0)
    types, positions = ([rng.integers(0, limit, len(row)).tolist() for row in ROWS] for limit in (2, WINDOW))
    expected = np.array(
        [
            POOLINGS[pooling](
                torch_outputs(torch_model, [r], token_type_ids=[t], position_ids=[p])["last_hidden_state"][0]
            )
            for r, t, p in zip(ROWS, types, positions, strict=True)
        ]
    )
    if use_pooler:
        weight, bias = (state_of(torch_model)[f"pooler.dense.{part}"] for part in ("weight", "bias"))
        expected = np.tanh(expected @ weight.T + bias)
    assert_close(jf.Encoder(folder).encode(ROWS, types, positions, pooling=pooling, use_pooler=use_pooler), expected)


@pytest.mark.parametrize(("pooling", "rows_fed"), [("first", [64, 16]), ("mean", [64, 64])])
def test_only_pooled_tokens_go_through_the_last_feed_forward_layer(checkpoint, pooling, rows_fed):
    encoder = jf.Encoder(checkpoint("bert", None, intermediate_size=72).folder)
    packed = next(pack(make_rows(encoder.model.config, random_rows([30, 30])), 64)).packed
    program = encoder_module._encode.jitted.trace(encoder._flat, packed, pooling=pooling, use_pooler=False).jaxpr
    products = [step.outvars[0].aval.shape for step in equations(program) if step.params.get("name") == "linear"]
    assert [shape[1] for shape in products if shape[-1] == 72] == rows_fed


@pytest.mark.slow
@pytest.mark.optimized
def test_a_thousand_lengths_compile_few_programs_and_then_none(checkpoint, monkeypatch):
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(encoder_module._encode.__wrapped__, n=22)
    monkeypatch.setattr(encoder_module, "_encode", jax.jit(counted, static_argnames=("pooling", "use_pooler")))
    folder = checkpoint("bert", None, max_position_embeddings=1000, num_hidden_layers=1).folder
    rows = random_rows(range(1, 1001))
    with compiled_programs() as first_pass:
        first = jf.Encoder(folder).encode(rows)
    again = jf.Encoder(folder)
    with compiled_programs() as second_pass:
        assert np.array_equal(again.encode(rows), first)
    assert first_pass and not second_pass


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_ten_threads_get_the_serial_results(checkpoint, dtype):
    encoder = jf.Encoder(checkpoint("bert", None).folder, dtype=dtype)
    jobs = [random_rows([WINDOW] * 16, seed) for seed in range(100)]
    with ThreadPoolExecutor(10) as pool:
        threaded = list(pool.map(encoder.encode, jobs))
    assert np.array_equal(threaded, [encoder.encode(rows) for rows in jobs])


def test_nothing_gives_nothing_and_one_gives_one(checkpoint):
    encoder = jf.Encoder(checkpoint("bert", None).folder)
    assert encoder.encode([]).shape == (0, WIDTH) and encoder.encode([], pooling=None) == []
    assert np.array_equal(encoder.encode("the cat"), encoder.encode([encoder.tokenizer.encode("the cat")])[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": [[1], [VOCAB]]}, f"holds {VOCAB}.*0 to {VOCAB - 1}"),
        ({"rows": [[1] * (WINDOW + 1)]}, f"{WINDOW + 1} tokens.*limit is {WINDOW}"),
        ({"rows": [[1], []]}, "Row 1 is empty"),
        ({"rows": [[1.0]]}, "integers"),
        ({"rows": [[[1]]]}, "flat list"),
        ({"rows": [None]}, "not None"),
        ({"rows": ["text"]}, "tokenizer="),
        ({"rows": [[1, 2]], "token_type_ids": [[0, 2]]}, "holds 2"),
        ({"rows": [[1, 2]], "position_ids": [[0]]}, "1 values for 2 ids"),
        ({"rows": [[1]], "pooling": "cls"}, "'cls'.*'first'"),
        ({"rows": [[1]], "use_pooler": True}, "no pooler"),
    ],
)
def test_bad_input_is_named(checkpoint, arguments, message):
    with pytest.raises(ValueError, match=message):
        jf.Encoder(jf.load(checkpoint("bert").folder)).encode(**arguments)
