"""`Generator` on today's models: messages, exact text, the checkpoint's settings, reuse and steering."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.decoding import pool
from jaxformers.decoding.transcript import Transcript
from tests import tiny
from tests.answers import recorded
from tests.compiles import compiled_programs
from tests.decoding.expected import assert_same_generations, torch_scores, transformers_generate
from tests.resources import reference

LONG = {"max_position_embeddings": 256}
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}
CHAT = [{"role": "user", "content": "the cat"}]
VECTOR = np.random.default_rng(0).normal(0, 2, tiny.WIDTH).astype(np.float32)


@pytest.fixture(scope="module")
def llama(checkpoint):
    return checkpoint("llama", **LONG)


@pytest.fixture
def generator(llama):
    return jf.Generator(llama.folder)


@recorded
def chat_ids(folder, messages, add_generation_prompt=True):
    tokenizer = reference("transformers").AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)["input_ids"]


def test_messages_are_a_prompt_with_one_start_token(llama, generator):
    ids = chat_ids(llama.folder, CHAT)
    assert ids.count(1) == 1
    reply = generator.generate(CHAT, **EIGHT)
    assert_same_generations(reply, transformers_generate(llama.torch, ids, **EIGHT))
    assert "".join(generator.stream(CHAT, **EIGHT)) == reply.text
    assert [one.token_ids for one in generator.generate([CHAT, ids], **EIGHT)] == [reply.token_ids] * 2
    tiny.assert_close(generator.score(CHAT), torch_scores(llama.torch, ids))


def test_targets_are_scored_as_what_follows_their_text(llama, generator):
    encode = generator.tokenizer.encode
    for target, scores in zip([" cat", "se"], generator.score("the", [" cat", "se"]), strict=True):
        tiny.assert_close(scores, torch_scores(llama.torch, encode("the" + target))[1:])
    first, second = generator.score([[5, 6, 7], CHAT], [[8, 9], []])
    tiny.assert_close(first, torch_scores(llama.torch, [5, 6, 7, 8, 9])[2:])
    assert second.shape == (0,)
    with pytest.raises(jf.InputError, match="2 texts but 1 targets"):
        generator.score(["a", "b"], ["c"])


@pytest.mark.parametrize("text", [" the cat", "at  \u00e9t\u00e9 \U0001f600\n", " \u4e2d\u6587 a"])
def test_text_is_exact_in_a_byte_fallback_vocabulary(generator, text):
    tok = generator.tokenizer
    ids = tok.encode("the" + text)[2:]
    transcript = Transcript(tok, [], [])
    pieces = [transcript.add([token], final=False) for token in ids]
    assert "".join(pieces) == text


def test_a_continuation_keeps_its_first_space_and_a_reply_drops_it(generator):
    (the,) = generator.tokenizer.encode("the", add_special_tokens=False)
    only_the = {"sequence_bias": {(the,): 1000.0}, "max_new_tokens": 2}
    assert [one.text for one in generator.generate(["a", CHAT], **only_the)] == [" the the", "the the"]
    assert (
        generator.generate("a", sequence_bias={(tiny.VOCAB - 1,): 1000.0}, max_new_tokens=2).text == ""
    )  # A spare id.


def with_settings(llama, folder, **settings):
    shutil.copytree(llama.folder, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_the_checkpoints_settings_are_the_defaults(llama, tmp_path):
    prompt = [1, 9, 8]
    ((plain, _),) = transformers_generate(llama.torch, prompt, max_new_tokens=9)
    settings = {"repetition_penalty": 1.5, "max_length": 12, "min_length": 6, "eos_token_id": [2, plain[0]]}
    folder = with_settings(llama, tmp_path / "model", **settings, temperature=0.5)
    expected = transformers_generate(llama.torch, prompt, **settings)
    assert expected[0][0] != plain
    assert_same_generations(jf.Generator(folder).generate(prompt), expected)
    assert jf.Generator(folder, generation_config=False).generate(prompt).token_ids == plain[:1]
    given = {"repetition_penalty": 1.0, "max_new_tokens": 9, "eos_token_id": 2}
    assert jf.Generator(folder).generate(prompt, **given).token_ids == plain
    with pytest.raises(jf.InputError, match="max_length=12. Give max_new_tokens"):
        jf.Generator(folder).generate(prompt * 4)


def test_a_checkpoint_that_samples_takes_sampling_options_alone(llama, generator, tmp_path):
    sampler = jf.Generator(with_settings(llama, tmp_path / "model", do_sample=True, top_k=3, temperature=2.0))
    expected = generator.generate("a", do_sample=True, top_k=3, temperature=2.0, seed=1, **EIGHT)
    assert sampler.generate("a", seed=1, **EIGHT) == expected
    assert sampler.generate("a", do_sample=False, **EIGHT) == generator.generate("a", **EIGHT) != expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"do_sample": True, "typical_p": 0.5}, "typical_p=0.5"), ({"num_beams": -1}, "num_beams")],
)
def test_a_setting_that_cannot_be_followed_is_named(llama, settings, message, tmp_path):
    folder = with_settings(llama, tmp_path / "model", **settings)
    with pytest.raises(ValueError, match=f"generation_config.json sets .*{message}.*generation_config=False"):
        jf.Generator(folder).generate([])
    assert jf.Generator(folder, generation_config=False).generate([]) == []


def test_the_settings_are_named_only_where_they_bear_on_an_error(llama, tmp_path):
    generator = jf.Generator(with_settings(llama, tmp_path / "model", num_beams=2))
    with pytest.raises(jf.InputError, match="is above num_beams=2.*generation_config=False"):
        generator.generate([], num_return_sequences=3)
    with pytest.raises(jf.InputError, match=r"Did you mean 'num_beams'\?$"):
        generator.generate([], num_beam=3)


def reused(steps):
    """How many tokens each prompt took from the cache's pages."""
    starts = {}
    for chunks in steps:
        for chunk in chunks:
            starts.setdefault(chunk.request, chunk.start)
    return list(starts.values())


def test_a_prefix_is_reused_as_far_as_it_is_the_same(llama, generator, steps):
    (first, more), turns = tiny.random_rows([90, 70]), []
    changed = [*first[:70], 5, *first[71:]]
    for make in (lambda: first, lambda: first + turns[0] + more, lambda: changed, lambda: changed, lambda: more):
        result = generator.generate(prompt := make(), **EIGHT)
        assert_same_generations(result, transformers_generate(llama.torch, prompt, **EIGHT))
        turns.append(result.token_ids)
    assert reused(steps) == [0, 96, 64, 80, 0]


@pytest.mark.slow
def test_a_system_prompt_serves_a_batch_and_beams(llama, generator, steps):
    system, *questions = tiny.random_rows([80, 3, 30, 9])
    batch, options = [system + question for question in questions], EIGHT | {"num_beams": 2}
    generator.generate(batch[0], **options)
    for ours, prompt in zip(generator.generate(batch, **options), batch, strict=True):
        assert_same_generations(ours, transformers_generate(llama.torch, prompt, **options))
    assert reused(steps) == [0, 80, 80, 80]


def test_kept_prefixes_stay_within_their_budget(llama, steps, monkeypatch):
    one_page = 2 * 2 * 16 * 16 * 4
    monkeypatch.setattr(pool, "_KEPT_BYTES", 13 * one_page)
    monkeypatch.setattr(pool, "_BUDGET_BYTES", 20 * one_page)
    generator, (a, b, c) = jf.Generator(llama.folder), tiny.random_rows([90, 90, 90])
    for prompt in (a, b, c, b, a):
        generator.generate(prompt, **EIGHT)
    assert reused(steps) == [0, 0, 0, 80, 0]


def test_only_prompts_with_the_same_salt_share_a_prefix(generator, steps):
    (prompt,) = tiny.random_rows([90])
    results = [generator.generate(prompt, cache_salt=salt, **EIGHT).token_ids for salt in ("a", None, "b", "a")]
    "".join(generator.stream(prompt, cache_salt="b", **EIGHT))
    assert reused(steps) == [0, 0, 0, 80, 80] and results == results[:1] * 4


def test_threads_and_abandoned_streams_share_prefixes(llama, generator, steps):
    (prompt,) = tiny.random_rows([90])
    stream = generator.stream(prompt, **EIGHT)
    next(stream), stream.close()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: generator.generate(prompt, **EIGHT), range(8)):
            assert_same_generations(result, transformers_generate(llama.torch, prompt, **EIGHT))
    assert reused(steps) == [0] + [80] * 8


@recorded
def steered_in_pytorch(model, prompt, vector, last_only, **options):
    def add(module, inputs, output):
        output[:, -1 if last_only else slice(None)] += reference("torch").tensor(vector)

    with model.model.layers[0].register_forward_hook(add):
        return transformers_generate(model, prompt, **options)


@pytest.mark.parametrize(("last_only", "beams"), [(False, 1), pytest.param(True, 2, marks=pytest.mark.slow)])
def test_steering_gives_the_tokens_of_a_pytorch_hook(llama, generator, last_only, beams):
    rows, options = tiny.random_rows([9, 3, 5]), EIGHT | {"num_beams": beams}
    replace = {"blocks.0.output": lambda x: x.at[:, -1].add(VECTOR[None]) if last_only else x + VECTOR[None, None]}
    for ours, row in zip(generator.generate(rows, replace=replace, **options), rows, strict=True):
        expected = steered_in_pytorch(llama.torch, row, VECTOR, last_only, **options)
        assert expected != transformers_generate(llama.torch, row, **options)
        assert_same_generations(ours, expected)


def test_an_edit_sees_a_calls_prompts_side_by_side(llama, generator):
    rows, vectors = tiny.random_rows([9, 9]), np.stack([VECTOR, -VECTOR])
    results = generator.generate(rows, replace={"blocks.0.output": lambda x: x + vectors[:, None]}, **EIGHT)
    for ours, row, vector in zip(results, rows, vectors, strict=True):
        assert_same_generations(ours, steered_in_pytorch(llama.torch, row, vector, False, **EIGHT))


def test_a_function_sees_its_variables_as_they_are_and_arrays_compile_nothing(llama, generator, steps):
    (prompt,) = tiny.random_rows([90])
    replace = {"blocks.0.output": lambda x: x + vector}
    generator.generate(prompt, **EIGHT)
    for turn, vector in enumerate([VECTOR[None, None], -VECTOR[None, None]]):
        with compiled_programs() as compiled:
            result = generator.generate(prompt, replace=replace, **EIGHT)
        assert bool(compiled) == (turn == 0)
        assert_same_generations(result, steered_in_pytorch(llama.torch, prompt, vector[0, 0], False, **EIGHT))
    assert "".join(generator.stream(prompt, replace=replace, **EIGHT)) == result.text
    # The steered calls neither took the kept prefix nor left theirs.
    assert_same_generations(generator.generate(prompt, **EIGHT), transformers_generate(llama.torch, prompt, **EIGHT))
    assert reused(steps) == [0, 0, 0, 0, 80]


@pytest.mark.slow
def test_every_activation_can_be_replaced_while_generating(llama, generator):
    options = EIGHT | {"num_beams": 2}
    result = generator.generate([1, 9, 8], replace={"*": lambda x: x}, **options)
    assert_same_generations(result, transformers_generate(llama.torch, [1, 9, 8], **options))
    # With no features every word has the same score, and the first is taken.
    assert generator.generate("a", replace={"head.features": 0.0}, max_new_tokens=3).token_ids == [0, 0, 0]


@pytest.mark.parametrize(
    ("replace", "message"),
    [({"blocks.9.output": 0.0}, "no activation"), ({"embeddings": jnp.ones(3)}, r"shape \(3,\)"), ([1], "Give a dict")],
)
def test_a_bad_replacement_is_named(generator, replace, message):
    with pytest.raises(jf.InputError, match=message):
        generator.generate("a", replace=replace)
