"""A recurrent layer's state in generation: each text is PyTorch's, however its steps fall."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.decoding import model_runner
from jaxformers.decoding.drafts import PromptLookup
from tests import tiny
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, transformers_generate

pytestmark = pytest.mark.slow
LONG = {"max_new_tokens": 24, "min_new_tokens": 24}
SHARED = tiny.random_rows([40], seed=3)[0]
ROWS = [SHARED + row for row in tiny.random_rows([30, 2, 9])] + tiny.random_rows([1, 5], seed=1)


@pytest.fixture(scope="module")
def qwen(checkpoint):
    return checkpoint("qwen3_5_text", max_position_embeddings=1024)


def assert_all_are_pytorchs(generator, qwen, rows=ROWS, **options):
    for found, row in zip(generator.generate(rows, **LONG, **options), rows, strict=True):
        assert_same_generations(found, transformers_generate(qwen.torch, row, use_cache=False, **LONG, **options))


@pytest.mark.sweep(but="None")
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_second_round_takes_up_saved_states_and_a_third_compiles_nothing(qwen, implementation, steps):
    generator = jf.Generator(jf.load(qwen.folder, implementation=implementation))
    assert_all_are_pytorchs(generator, qwen)
    steps.clear()
    assert_all_are_pytorchs(generator, qwen)
    assert sorted(chunk.start for chunk in steps[0]) == [0, 0, 32, 48, 64]
    with compiled_programs() as compiled:
        assert_all_are_pytorchs(generator, qwen)
    assert not compiled


def test_a_prompt_of_several_chunks_and_beams(qwen):
    generator = jf.Generator(qwen.folder)
    assert_all_are_pytorchs(generator, qwen, tiny.random_rows([600]))
    assert_all_are_pytorchs(generator, qwen, ROWS[2:4], num_beams=3)


def test_a_rejected_draft_is_rolled_back(qwen, monkeypatch):
    ((expected, _),) = transformers_generate(qwen.torch, ROWS[4], use_cache=False, **LONG)

    def two_right_then_wrong(self, wanted):
        return {chunk: (*expected[chunk.end - 5 :][:2], 7, 7, 7)[:count] for chunk, count in wanted.items()}

    monkeypatch.setattr(PromptLookup, "guess", two_right_then_wrong)
    generator = jf.Generator(qwen.folder)
    assert generator.generate(ROWS[4], **LONG).token_ids == expected
    assert 8 < generator._engine.speculation.accepted < generator._engine.speculation.drafted


def test_texts_that_are_preempted_go_on(qwen, steps):
    generator = jf.Generator(qwen.folder)
    generator._engine._pool.limits = generator._engine._pool.limits._replace(pages=9)
    generator._engine._reset()
    assert_all_are_pytorchs(generator, qwen)
    assert any(
        chunk.end - chunk.start > 1 and chunk.end > len(chunk.request.prompt) for step in steps for chunk in step
    )


@pytest.mark.sweep
def test_on_a_mesh_and_planned_ahead(qwen, monkeypatch):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    assert_all_are_pytorchs(jf.Generator(qwen.folder, mesh=mesh), qwen)
    monkeypatch.setattr(model_runner, "on_accelerator", lambda: True)
    assert_all_are_pytorchs(jf.Generator(qwen.folder), qwen, ROWS * 2)


@pytest.mark.sweep
def test_under_edits_and_with_no_attention_at_all(qwen):
    generator = jf.Generator(qwen.folder)
    edited = generator.generate(ROWS, replace={"delta_net.heads": lambda x: x}, **LONG)
    assert [one.token_ids for one in edited] == [one.token_ids for one in generator.generate(ROWS, **LONG)]
    model = jf.load(qwen.folder, config={"num_hidden_layers": 1}, key=jax.random.key(0))
    found = jf.Generator(model).generate(ROWS[4], max_new_tokens=5).token_ids
    assert found == np.argmax(model(ROWS[4] + found).logits, -1)[4:-1].tolist()


def test_more_beams_than_there_are_states_for_are_refused(qwen):
    generator = jf.Generator(qwen.folder)
    generator._engine._pool.slots = 6
    with pytest.raises(jf.InputError, match="at most 3 beams"):
        generator.generate(ROWS[4], num_beams=4)
