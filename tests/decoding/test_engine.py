"""Requests that share the engine: each gets what transformers gives it alone, whatever its neighbours do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.batching.calls import Call, Cancelled
from jaxformers.decoding import engine, prompts
from jaxformers.decoding.batch import Batch
from jaxformers.models.weights import with_weights
from jaxformers.runners.generator import _described
from tests.answers import recorded
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.tiny import assert_close, random_rows, torch_outputs

WINDOW = 512
TOKEN_BYTES = 2 * 2 * 32 * 4
ROWS = random_rows([9, 3, 20, 5, 14, 7])


def exactly(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return checkpoint("gpt2", n_positions=WINDOW)


@pytest.fixture(scope="module")
def warm(gpt2):
    """Four lines fit its cache."""
    generator = jf.Generator(gpt2.folder, cache_mb=-(-4 * WINDOW * TOKEN_BYTES // 10**6))
    generator.warm_up()
    return generator


@pytest.fixture
def calls(monkeypatch):
    """For each call of the loop: the batch's shape, and the prompts on its lines. Each call takes one step."""
    seen, advance = [], Batch.advance

    def watched(self, *given):
        seen.append((self.shape, [request.prompt for request in self.requests.values()]))
        return advance(self, *given)

    monkeypatch.setattr(Batch, "advance", watched)
    monkeypatch.setattr(engine, "_CALL_SECONDS", 1e-9)
    return seen


def following(generator, prompt, **options):
    """A job that has joined the batch, and a function that gives its result."""
    job = generator._job([prompt], [prompt], generator._options(options), None, streams=True)
    changes = generator._shared.follow(job)
    next(changes)

    def result():
        list(changes)
        return _described(job.results()[0][0], generator._transcript(prompt, job.options, None))

    return result


def test_requests_with_their_own_options_join_a_running_batch_and_compile_nothing(gpt2, warm, calls):
    options = [
        exactly(30),
        exactly(20) | {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        exactly(9) | {"sequence_bias": [[[7], 3.0]], "suppress_tokens": [11, 12]},
        exactly(25) | {"bad_words_ids": [[7, 7]]},
    ]
    with compiled_programs() as compiled:
        results = [following(warm, row, **own) for row, own in zip(ROWS, options, strict=False)]
        results = [result() for result in results]
    for ours, row, own in zip(results, ROWS, options, strict=False):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **own))
    assert not compiled and ROWS[:4] in [running for _, running in calls]
    assert len(calls) == 30


def test_a_seeded_request_draws_the_same_alone_and_beside_any_other(gpt2, warm):
    modes = [
        {"do_sample": True, "seed": 1, "top_k": 10, "logprobs": 3},
        {"do_sample": True, "seed": 2, "top_k": 0, "top_p": 0.8, "temperature": 1.5},
        {"do_sample": True, "seed": 3, "top_k": 0, "stop_strings": ["e", "t"]},
        {"frequency_penalty": 0.9},
    ]
    cold = jf.Generator(gpt2.folder)
    results = [following(warm, row, max_new_tokens=24, **mode) for row, mode in zip(ROWS, modes, strict=False)]
    for result, row, mode in zip(results, ROWS, modes, strict=False):
        shared, alone = result(), cold.generate(row, max_new_tokens=24, **mode)
        assert (shared.token_ids, shared.text, shared.finish_reason) == (
            alone.token_ids,
            alone.text,
            alone.finish_reason,
        )
        assert [list(entry.top) for entry in shared.logprobs or []] == [list(e.top) for e in alone.logprobs or []]


def test_a_stream_moves_between_the_chunks_of_a_long_prompt(gpt2, warm, calls, monkeypatch):
    (long,), run_chunk = random_rows([400]), prompts.run_chunk
    monkeypatch.setattr(prompts, "run_chunk", lambda *given: calls.append("chunk") or run_chunk(*given))
    with compiled_programs() as compiled:
        stream = following(warm, ROWS[0], **exactly(30))
        result = warm.generate(long, **exactly(4))
    assert_same_generations(result, transformers_generate(gpt2.torch, long, **exactly(4)))
    assert_same_generations(stream(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))
    assert [call == "chunk" for call in calls[1:9]] == [True, False] * 4 and not compiled


def test_a_request_waits_for_room_and_one_that_never_fits_is_refused(gpt2, warm, calls):
    for ours, row in zip(warm.generate(ROWS * 2, **exactly(6)), ROWS * 2, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **exactly(6)))
    assert max(shape.lines for shape, _ in calls) == 4
    wide = jf.init(gpt2.torch.config.to_dict() | {"n_layer": 40}, key=jax.random.key(0), head="causal-lm")
    with pytest.raises(
        jf.InputError, match=r"9 tokens and a text of up to 309 needs 3\.16 MB.*limit is 1 MB.*cache_mb"
    ):
        jf.Generator(wide, cache_mb=1).generate(ROWS[0], max_new_tokens=300)


@pytest.mark.slow
def test_texts_that_outgrow_the_budget_take_turns(gpt2, calls):
    rows, options = random_rows([120] * 8), exactly(20)
    for ours, row in zip(jf.Generator(gpt2.folder, cache_mb=1).generate(rows, **options), rows, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **options))
    assert {shape[:2] for shape, _ in calls} == {(8, 128), (4, 256)}


@pytest.mark.slow
def test_finished_rows_of_a_long_list_make_room(gpt2, calls):
    rows, options = random_rows([6] * 48), {"max_new_tokens": 40, "eos_token_id": list(range(0, 300, 12))}
    for ours, row in zip(jf.Generator(gpt2.folder).generate(rows, **options), rows, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **options))
    assert any(
        set(map(tuple, rows[:32])) & (now := set(map(tuple, running))) and tuple(rows[32]) in now
        for _, running in calls
    )


def test_a_long_list_lets_another_caller_in(gpt2, warm, calls):
    job = warm._job([ROWS[1]] * 40, [ROWS[1]] * 40, warm._options(exactly(3)), None, streams=False)
    changes = warm._shared.follow(job)
    next(changes)
    warm.generate(ROWS[0], **exactly(3))
    assert len(job.waiting) > 20
    changes.close()


def test_a_cancelled_call_frees_its_line(gpt2, warm, calls):
    other = following(warm, ROWS[0], **exactly(30))
    call = Call(on_piece=lambda piece: call.cancel())
    with pytest.raises(Cancelled):
        call.run(warm.generate, ROWS[1], **exactly(200))
    assert_same_generations(other(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))
    assert sum(ROWS[1] in running for _, running in calls) == 1
    assert not warm._shared.engine._batch._cache


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_request_that_fails_harms_no_other(gpt2, warm, monkeypatch, error):
    def fails_with_the_second(self, *given):
        taken = advance(self, *given)
        if any(request.prompt == ROWS[1] for request in self.requests.values()):
            self._cache.clear()
            raise error
        return taken

    advance = Batch.advance
    monkeypatch.setattr(Batch, "advance", fails_with_the_second)
    other = following(warm, ROWS[0], **exactly(30))
    with pytest.raises(error):
        warm.generate(ROWS[1], **exactly(30))
    assert_same_generations(other(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))


def test_nan_does_not_pass_to_the_next_request_on_its_line(gpt2):
    model = jf.load(gpt2.folder, implementation="xla")
    positions = model.backbone.positions.weight.get_value().at[40].set(np.nan)
    generator = jf.Generator(with_weights(model, {"backbone.positions.weight": positions}), tokenizer=gpt2.folder)
    other = following(generator, ROWS[0], **exactly(30))
    assert np.isnan(generator.generate(random_rows([45])[0], max_new_tokens=1).score)
    assert_same_generations(
        generator.generate(ROWS[1], **exactly(6)), transformers_generate(gpt2.torch, ROWS[1], **exactly(6))
    )
    other()


def test_the_pieces_of_threads_join_to_their_results(warm):
    start = threading.Barrier(6)

    def chat(seed):
        pieces = []
        start.wait()
        options = {"do_sample": True, "seed": seed, "num_return_sequences": 2, "logprobs": 1, "stop_strings": "zq"}
        call = Call(on_piece=pieces.append)
        results = call.run(warm.generate, ROWS[:2], max_new_tokens=20, **options)
        assert call.tokens_read == 12
        for number, result in enumerate([*results[0], *results[1]]):
            own = [piece for piece in pieces if piece.number == number]
            assert "".join(piece.text for piece in own) == result.text
            assert [entry for piece in own for entry in piece.logprobs] == result.logprobs

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(chat, range(6)))


def test_sources_join_a_running_encoder_decoder(checkpoint):
    t5 = checkpoint("t5")
    generator, sources = jf.Generator(t5.folder), random_rows([9, 70, 4])
    results = [following(generator, source, **exactly(12)) for source in sources]
    for result, source in zip(results, sources, strict=True):
        assert_same_generations(result(), transformers_generate(t5.torch, source, **exactly(12)))


@pytest.mark.sweep(but="bart")
@pytest.mark.slow
@pytest.mark.parametrize(("family", "ways"), [("bart", None), ("llama", (2, 2))])
def test_warming_up_covers_an_encoder_decoder_and_a_mesh(checkpoint, family, ways):
    torch_model, folder = checkpoint(family)
    mesh = ways and jax.make_mesh(ways, ("data", "model"))
    generator = jf.Generator(folder, mesh=mesh, cache_mb=1)
    generator.warm_up()
    with compiled_programs() as compiled:
        results = generator.generate(ROWS, **exactly(5))
    for ours, row in zip(results, ROWS, strict=True):
        assert_same_generations(ours, transformers_generate(torch_model, row, **exactly(5)))
    assert not [program for program in compiled if "advance" in program["fun_name"] or not mesh], compiled


@recorded
def likeliest(model, row, count):
    logits = torch_outputs(model, [row])["logits"][0, :-1].astype(np.float64)
    scores = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    ids = np.argsort(-scores)[:, :count]
    return {"own": scores[np.arange(len(row) - 1), row[1:]], "ids": ids, "top": np.take_along_axis(scores, ids, 1)}


def test_scored_tokens_come_with_their_rivals(gpt2, warm):
    found, expected = warm.score(ROWS[0], logprobs=3), likeliest(gpt2.torch, ROWS[0], 3)
    assert [entry.token_id for entry in found] == ROWS[0][1:]
    assert [list(entry.top) for entry in found] == expected["ids"].tolist()
    assert_close([entry.logprob for entry in found], expected["own"])
    assert_close([list(entry.top.values()) for entry in found], expected["top"])
    assert warm.score(ROWS[0][:4], ROWS[0][4:], logprobs=3) == found[3:]
