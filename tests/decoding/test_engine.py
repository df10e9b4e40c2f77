"""Requests that share the engine: each gets what transformers gives it alone, whatever its neighbours do."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.batching.sharing import Cancelled
from jaxformers.decoding import model_runner, pool
from jaxformers.models.weights import with_weights
from jaxformers.runners.call import Call
from jaxformers.runners.generator import generate_for_protocol, prompt_logprobs
from jaxformers.runners.runner import Client, for_client
from tests.answers import recorded
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.kernels.cases import needs_native
from tests.tiny import assert_close, random_rows, torch_outputs

WINDOW = 512
ROWS = random_rows([9, 3, 20, 5, 14, 7])


def exactly(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return checkpoint("gpt2", n_positions=WINDOW)


@pytest.fixture(scope="module")
def warm(gpt2):
    """Its cache holds 1,952 tokens."""
    generator = jf.Generator(gpt2.folder, cache_mb=1)
    generator.warm_up()
    return generator


def prompts_in(chunks):
    return [chunk.request.prompt for chunk in chunks]


def pages_held(generator):
    return generator._engine._schedulers[0].tables.allocator.held


def following(generator, prompt, **options):
    """Starts a job, until it has a token. Gives a function that returns its result."""
    call, stack = Call(generator, [prompt], options), contextlib.ExitStack()
    job = call.job
    wait, (request,), job.streams = stack.enter_context(generator._engine.running(job)), job.requests, True
    wait(lambda: any(len(sequence.tokens) > len(request.prompt) for sequence in request.sequences))

    def result():
        with stack:
            wait(lambda: False)
        return call.results()[0][0]

    return result


def for_a_server(generator, prompts, on_piece=None, may_be_cut=False, **options):
    return generate_for_protocol(generator, prompts, options, may_be_cut=may_be_cut, on_piece=on_piece)


def test_requests_with_their_own_options_join_a_running_batch_and_compile_nothing(gpt2, warm, steps, monkeypatch):
    monkeypatch.setattr(warm._engine.speculation, "drafters", [])  # So that steps can be counted.
    options = [
        exactly(30),
        exactly(20) | {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        exactly(9) | {"sequence_bias": [[[7], 3.0]], "suppress_tokens": [11, 12]},
        exactly(25) | {"bad_words_ids": [[7, 7]]},
        exactly(12) | {"num_beams": 3},
    ]
    with compiled_programs() as compiled:
        results = [following(warm, row, **own) for row, own in zip(ROWS, options, strict=False)]
        results = [result() for result in results]
    for ours, row, own in zip(results, ROWS, options, strict=False):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **own))
    assert not compiled and [*ROWS[:4], *[ROWS[4]] * 3] in map(prompts_in, steps)
    assert len(steps) == 30


def test_no_length_option_or_echo_compiles_after_warming_up(warm):
    rng, modes = (
        np.random.default_rng(0),
        [{}, {"do_sample": True, "logprobs": 64}, {"num_beams": 4}, {"stop_strings": "e"}],
    )
    with compiled_programs() as compiled:
        for turn, length in enumerate([1, 2, 8, 9, 33, 65, 129, 257, 500]):
            rows = rng.integers(0, 256, (turn % 3 * 5 + 1, length)).tolist()
            warm.generate(rows, max_new_tokens=9, **modes[turn % 4])
            prompt_logprobs(warm, rows[:1], 2, None)
    assert not compiled and not pages_held(warm)


@pytest.mark.parametrize("length", [15, 16, 17, 32])
def test_a_prompt_at_the_edge_of_a_page_gives_the_same_when_it_is_cached(gpt2, warm, steps, length):
    (row,), salt = random_rows([length]), str(length)
    for _ in range(2):
        steps.clear()
        result = warm.generate(row, cache_salt=salt, **exactly(4))
        assert_same_generations(result, transformers_generate(gpt2.torch, row, **exactly(4)))
    assert (steps[0][0].start, steps[0][0].end) == ((length - 1) // 16 * 16, length)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "min_new_tokens": 20},
        {"num_beams": 4, "num_return_sequences": 4, "repetition_penalty": 1.2, "eos_token_id": [7, 93, 211]},
        {"num_beams": 8, "num_return_sequences": 8, "min_new_tokens": 40},
    ],
    ids=["penalty", "4-beams", "8-beams"],
)
def test_several_steps_in_one_call_give_the_same_tokens(gpt2, warm, monkeypatch, options):
    taken, decode = [], model_runner.ModelRunner.run_steps
    monkeypatch.setattr(model_runner.ModelRunner, "run_steps", lambda *given: taken.append(decode(*given)) or taken[-1])
    result = warm.generate(ROWS[2], max_new_tokens=40, **options)
    assert_same_generations(result, transformers_generate(gpt2.torch, ROWS[2], max_new_tokens=40, **options))
    assert max(record.steps for record in taken) > 4 and not pages_held(warm)


def test_beams_with_more_candidates_than_the_vocabulary_has(gpt2):
    config = gpt2.torch.config.to_dict() | {"vocab_size": 12, "bos_token_id": 0, "eos_token_id": 11}
    generator = jf.Generator(jf.init(config, key=jax.random.key(0), head="causal-lm"))
    options = {"num_beams": 5, "num_return_sequences": 5, "eos_token_id": [10, 11], "length_penalty": 0.0}
    for result in generator.generate([1, 2, 3], max_new_tokens=12, min_new_tokens=10, **options):
        assert result.score == pytest.approx(generator.score([1, 2, 3], result.token_ids).sum(), abs=1e-3)


def test_options_may_be_numpys_numbers(gpt2, warm):
    result = warm.generate(ROWS[0], num_beams=np.int64(5), length_penalty=np.int64(-1), max_new_tokens=np.int32(4))
    expected = transformers_generate(gpt2.torch, ROWS[0], num_beams=5, length_penalty=-1.0, max_new_tokens=4)
    assert_same_generations(result, expected)


@pytest.mark.parametrize("beams", [1, 2])
def test_more_changes_than_a_program_holds_are_made_by_the_host(checkpoint, beams):
    original, folder = checkpoint("gpt2", vocab_size=900)
    options = exactly(5) | {"suppress_tokens": list(range(200, 850)), "repetition_penalty": 1.4, "num_beams": beams}
    for ours, row in zip(jf.Generator(folder).generate(ROWS * 2, **options), ROWS * 2, strict=True):
        assert_same_generations(ours, transformers_generate(original, row, **options))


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


def test_a_stream_moves_between_the_chunks_of_a_long_prompt(gpt2, warm, steps):
    (long,) = random_rows([400])
    stream = following(warm, ROWS[0], **exactly(30))
    result = warm.generate(long, **exactly(4))
    assert_same_generations(result, transformers_generate(gpt2.torch, long, **exactly(4)))
    assert_same_generations(stream(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))
    assert [prompts_in(chunks) for chunks in steps[1:9]] == [[ROWS[0], long]] * 8


def test_a_text_that_could_never_fit_is_refused_unless_it_may_be_cut(gpt2):
    deep = jf.init(
        gpt2.torch.config.to_dict() | {"n_embd": 1024, "n_layer": 1}, key=jax.random.key(0), head="causal-lm"
    )
    generator, options = jf.Generator(deep, cache_mb=1), {"max_new_tokens": 300, "eos_token_id": None}
    with pytest.raises(jf.InputError, match=r"9 tokens and a text of up to 309 needs 2\.62 MB.*is 0\.92 MB.*cache_mb"):
        generator.generate(ROWS[0], **options)
    ((result,),) = for_a_server(generator, ROWS[:1], may_be_cut=True, **options)
    assert (len(result.token_ids), result.finish_reason) == (7 * 16 + 1 - 9, "length")  # The last token needs no room.


def test_texts_that_outgrow_the_budget_take_turns(gpt2, warm, steps):
    rows, options = random_rows([230] * 8), exactly(40)
    for ours, row in zip(warm.generate(rows, **options), rows, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **options))
    assert any(chunk.end > 230 and chunk.end - chunk.start > 1 for chunks in steps for chunk in chunks)


@needs_native
@pytest.mark.slow
def test_in_int8_a_sample_has_the_same_bits_alone_and_when_it_is_preempted(gpt2):
    model, rows = jf.load(gpt2.folder, dtype="int8"), random_rows([200] * 12)
    options = exactly(90) | {"do_sample": True, "seed": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    pieces, tight = [], jf.Generator(model, tokenizer=gpt2.folder, cache_mb=1)
    crowded = for_a_server(tight, rows, pieces.append, **options)
    assert tight._engine._pool.count * 16 < 12 * 289 and tight._engine._pool.layout().pages.stored.dtype == np.int16
    for number, (ours,) in enumerate(crowded):
        assert "".join(piece.parts.text for piece in pieces if piece.number == number) == ours.text
    assert [ours for (ours,) in crowded] == jf.Generator(model, tokenizer=gpt2.folder).generate(rows, **options)


def test_a_window_runs_past_the_budget(checkpoint):
    original, folder = checkpoint("mistral", max_position_embeddings=2048, num_key_value_heads=4, head_dim=16)
    (row,) = random_rows([1200])  # The cache holds 976 tokens.
    result = jf.Generator(folder, cache_mb=1).generate(row, **exactly(20))
    assert_same_generations(result, transformers_generate(original, row, **exactly(20)))


@pytest.mark.slow
def test_finished_rows_of_a_long_list_make_room(gpt2, steps):
    rows, options = random_rows([6] * 80), {"max_new_tokens": 40, "eos_token_id": list(range(0, 300, 12))}
    for ours, row in zip(jf.Generator(gpt2.folder).generate(rows, **options), rows, strict=True):
        assert_same_generations(ours, transformers_generate(gpt2.torch, row, **options))
    first = next(prompts for prompts in map(prompts_in, steps) if rows[64] in prompts)
    assert len(first) == 64 and any(row in first for row in rows[:64])


def test_a_long_list_lets_another_caller_in(warm):
    job = Call(warm, [ROWS[1]] * 400, exactly(3)).job
    with warm._engine.running(job) as wait:
        wait(lambda: job.requests[0].results is not None)
        warm.generate(ROWS[0], **exactly(3))
        assert sum(request.results is None for request in job.requests) > 200
    assert not pages_held(warm)


@pytest.mark.parametrize("after", [0, 2, 12], ids=["waiting", "in-prefill", "decoding"])
def test_a_cancelled_call_gives_its_pages_back(gpt2, warm, steps, after):
    other, (long,) = following(warm, ROWS[0], **exactly(30)), np.random.default_rng(after).integers(0, 256, (1, 200))
    with pytest.raises(Cancelled):
        for_client(warm, Client(is_gone=lambda: len(steps) > after)).generate(long, **exactly(200))
    assert pages_held(warm) == -(-(9 + after) // 16)
    assert_same_generations(other(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))
    assert not pages_held(warm)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_step_that_fails_with_the_cache_in_hand_harms_no_other_call(gpt2, warm, monkeypatch, error):
    def fails_with_the_second(flat, memory, inputs, *others, **static):
        result = step(flat, memory, inputs, *others, **static)
        assert memory.pages.stored.is_deleted()
        if ROWS[1][-1] in inputs.ids:
            raise error
        return result

    step = model_runner.step
    monkeypatch.setattr(model_runner, "step", fails_with_the_second)
    other = following(warm, ROWS[0], **exactly(30))
    with pytest.raises(error):
        warm.generate(ROWS[1], **exactly(30))
    assert_same_generations(other(), transformers_generate(gpt2.torch, ROWS[0], **exactly(30)))
    assert not pages_held(warm)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory from Linux's /proc")
def test_memory_follows_the_tokens_in_use(checkpoint, monkeypatch):
    def resident_mb():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    generator = jf.Generator(checkpoint("gpt2", n_positions=8192).folder)
    before, pages = resident_mb(), generator._engine._pool.new_memory().pages
    assert jax.block_until_ready(pages).stored.nbytes > 1e9 and resident_mb() - before < 100

    monkeypatch.setattr(pool, "_KEPT_BYTES", 0)  # Then a quarter of the budget is kept: 30 pages.
    generator = jf.Generator(checkpoint("gpt2", n_positions=WINDOW).folder, cache_mb=1)
    for lengths, is_kept in (([400], True), ([300], True), ([400, 400], False)):
        generator.generate(random_rows(lengths), max_new_tokens=1, cache_salt=str(lengths))
        assert (generator._engine._runner._memory is not None) == is_kept


def test_nan_does_not_pass_to_the_next_owner_of_its_page(gpt2):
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
        read = []
        results = for_a_server(
            for_client(warm, Client(on_read=read.extend)), ROWS[:2], pieces.append, max_new_tokens=20, **options
        )
        assert read == [9, 3]
        for number, result in enumerate([*results[0], *results[1]]):
            own = [piece for piece in pieces if piece.number == number]
            assert "".join(piece.parts.text for piece in own) == result.text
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
    assert not compiled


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


def test_an_echo_scores_every_token_though_its_pages_are_cached(gpt2, warm):
    (row,) = random_rows([150])
    warm.generate(row, max_new_tokens=1)
    (found, nothing), expected = prompt_logprobs(warm, [row, [5]], 3, None), likeliest(gpt2.torch, row, 3)
    assert [entry.token_id for entry in found] == row[1:] and nothing == []
    assert [list(entry.top) for entry in found] == expected["ids"].tolist()
    assert_close([entry.logprob for entry in found], expected["own"])
