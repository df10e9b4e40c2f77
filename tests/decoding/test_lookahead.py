"""Steps that are planned while the last one runs, as on an accelerator. The texts are still transformers'."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.decoding import model_runner, pool, sampler
from jaxformers.decoding.scheduler import Scheduler
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.decoding.test_engine import exactly, following, pages_held
from tests.tiny import random_rows

ROWS = random_rows([9, 3, 20, 5, 14, 7, 15, 16, 31, 2, 11, 30])


@pytest.fixture(autouse=True)
def ahead(monkeypatch):
    monkeypatch.setattr(model_runner, "on_accelerator", lambda: True)


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return checkpoint("gpt2", n_positions=512)


def assert_as_alone(results, model, rows=ROWS, **options):
    for ours, row in zip(results, rows, strict=True):
        assert_same_generations(ours, transformers_generate(model, row, **options))


def noting(monkeypatch, owner, name, events):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: events.append(name) or real(*given, **named))


def test_each_step_starts_before_the_host_waits_for_the_last(gpt2, monkeypatch):
    events = []
    for owner, name in ((Scheduler, "plan"), (model_runner.ModelRunner, "run_step"), (sampler.Draw, "choices")):
        noting(monkeypatch, owner, name, events)
    assert_as_alone(jf.Generator(gpt2.folder).generate(ROWS, **exactly(20)), gpt2.torch, **exactly(20))
    assert events == ["plan", "run_step", *["plan", "run_step", "choices"] * 19, "plan", "choices"]


@pytest.mark.parametrize("budget", [10**6, 130_000], ids=["roomy", "preempting"])
def test_texts_that_end_at_different_steps_and_rules_that_follow_each_token(gpt2, monkeypatch, budget):
    options = {"max_new_tokens": 30, "eos_token_id": list(range(0, 256, 9)), "no_repeat_ngram_size": 1}
    monkeypatch.setattr(pool, "_BUDGET_BYTES", budget)
    generator = jf.Generator(gpt2.folder)
    results = generator.generate(ROWS, **options)
    assert_as_alone(results, gpt2.torch, **options)
    assert len({len(result.token_ids) for result in results}) > 3 and not pages_held(generator)


def test_a_page_that_an_awaited_token_filled_is_shared_by_what_it_holds(gpt2, steps):
    generator, options = jf.Generator(gpt2.folder), exactly(20)
    longer = [row + result.token_ids for row, result in zip(ROWS, generator.generate(ROWS, **options), strict=True)]
    steps.clear()
    assert_as_alone(generator.generate(longer[:2], **exactly(3)), gpt2.torch, longer[:2], **exactly(3))
    assert [chunk.start for chunk in steps[0]] == [16, 16]


def test_beams_and_a_cancelled_stream_beside_it_and_nothing_compiles(gpt2):
    generator, options = jf.Generator(gpt2.folder, cache_mb=1), exactly(20) | {"no_repeat_ngram_size": 2}
    generator.warm_up()
    with compiled_programs() as compiled:
        result = following(generator, ROWS[0], **options)
        stream = generator.stream(ROWS[1], **options)
        next(stream)
        stream.close()
        beams = generator.generate(ROWS[2], num_beams=3, **exactly(5))
        assert_as_alone([result()], gpt2.torch, ROWS[:1], **options)
    assert_as_alone([beams], gpt2.torch, ROWS[2:3], num_beams=3, **exactly(5))
    assert not compiled and not pages_held(generator)


def test_ctrl_c_while_tokens_are_awaited_leaves_another_callers_text_whole(gpt2, monkeypatch):
    generator, options = jf.Generator(gpt2.folder), exactly(20) | {"no_repeat_ngram_size": 2}
    result = following(generator, ROWS[0], **options)

    def interrupt(draw):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sampler.Draw, "choices", interrupt)
        generator.generate(ROWS, **options)
    assert_as_alone([result()], gpt2.torch, ROWS[:1], **options)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "model"])
def test_a_warm_mesh_compiles_nothing_and_samples_as_an_engine_that_waits(gpt2, monkeypatch, axis):
    options, mesh = exactly(12) | {"do_sample": True, "seed": 3}, Mesh(np.array(jax.devices()[:2]), (axis,))
    generator = jf.Generator(gpt2.folder, mesh=mesh, cache_mb=1)
    generator.warm_up()
    with compiled_programs() as compiled:
        found = generator.generate(ROWS, **options)
    monkeypatch.undo()
    assert [one.token_ids for one in found] == [
        one.token_ids for one in jf.Generator(gpt2.folder).generate(ROWS, **options)
    ]
    assert not compiled
