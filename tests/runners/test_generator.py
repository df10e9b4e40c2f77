"""`Generator` on text: streams, stop strings, scores, control codes, errors and threads."""

import gc
import math
import re
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special

import jaxformers as jf
from tests.decoding.expected import assert_same_generations, torch_scores, transformers_generate
from tests.kernels.cases import each_back_end, needs_native
from tests.rounding import plainly_rounded
from tests.tiny import END, VOCAB, WINDOW, assert_close, random_rows

SAMPLING = {"do_sample": True, "temperature": 2.0, "top_k": 0, "max_new_tokens": 30, "min_new_tokens": 30}


@pytest.fixture(scope="module")
def gpt2(checkpoint):
    return jf.Generator(checkpoint("gpt2").folder)


@pytest.fixture(scope="module")
def ctrl(checkpoint):
    return jf.Generator(checkpoint("ctrl").folder)


@pytest.mark.sweep(but="gpt2")
@pytest.mark.parametrize(("name", "prompt"), [("gpt2", "the cat"), ("ctrl", "Ask me")])
def test_a_stream_joins_to_the_decoded_text(request, name, prompt):
    generator = request.getfixturevalue(name)
    for seed in range(10):
        result = generator.generate(prompt, seed=seed, **SAMPLING)
        assert "".join(generator.stream(prompt, seed=seed, **SAMPLING)) == result.text
        assert result.text == generator.tokenizer.decode(result.token_ids).removesuffix("@@")


def test_a_stream_computes_only_what_is_read(ctrl, steps):
    stream = ctrl.stream("Ask me")
    next(stream), next(stream), next(stream)
    stream.close()
    assert len(steps) == 3


@pytest.mark.optimized
@pytest.mark.sweep(but="gpt2-int8-native|t5-float32-xla")
@each_back_end
@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "int8"), ("t5", "float32")])
def test_no_program_copies_the_cache(checkpoint, family, dtype, implementation):
    model = jf.load(checkpoint(family).folder, dtype=dtype, implementation=implementation)
    engine = jf.Generator(model, cache_mb=2)._engine
    shape, checked = ",".join(map(str, engine._pool.layout().pages.stored.shape)), set()
    for prepare in engine.preparations(32):
        if not isinstance(prepare.func, types.MethodType):
            continue
        program = prepare.func.__self__.jitted.lower(*prepare.args, **prepare.keywords)
        name = program.as_text().split()[1], jax.tree.structure(program.args_info)
        if name not in checked and f"<{shape.replace(',', 'x')}x" in program.as_text():
            made_by = re.findall(rf"= \w+\[{shape}\]\S* ([a-z-]+)\(", program.compile().as_text())
            assert "parameter" in made_by and not {"copy", "transpose"} & set(made_by), name
            checked.add(name)
    assert len(checked) >= 4


def test_a_stop_string_across_tokens_is_left_out(gpt2):
    options = SAMPLING | {"seed": 0, "suppress_tokens": range(94, END)}
    whole = gpt2.generate("a", **options).text
    stop = whole[10:14]
    result = gpt2.generate("a", stop_strings=["never said", stop], **options)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert stop in gpt2.tokenizer.decode(result.token_ids) and stop not in gpt2.tokenizer.decode(result.token_ids[:-1])
    assert "".join(gpt2.stream("a", stop_strings=stop, **options)) == result.text


def test_stop_strings_end_beams_as_in_transformers(gpt2, checkpoint):
    torch_model, folder = checkpoint("gpt2")
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "suppress_tokens": list(range(94, 257))}
    options |= {"no_repeat_ngram_size": 1, "length_penalty": 0.0}
    options["stop_strings"] = [gpt2.generate("a", **options)[0].text[3:5]]
    results = gpt2.generate("a", **options)
    assert results[0].finish_reason == "stop"
    expected = transformers_generate(torch_model, gpt2.tokenizer.encode("a"), tokenizer_folder=folder, **options)
    assert_same_generations(results, expected)


@pytest.mark.slow
@pytest.mark.sweep(but="gpt2-int8|ctrl-bfloat16")
@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [(model_type, dtype) for model_type in ("gpt2", "ctrl") for dtype in ("bfloat16", "float16", "int8")],
)
def test_every_mode_runs_in_every_dtype(checkpoint, model_type, dtype):
    torch_model, folder = checkpoint(model_type)
    generator, prompts = jf.Generator(jf.load(folder, dtype=dtype)), random_rows([9, 2])
    modes = ({}, {"do_sample": True, "seed": 0}, {"num_beams": 2, "length_penalty": 0.0})
    results = [result for mode in modes for result in generator.generate(prompts, max_new_tokens=5, **mode)]
    # Rounding may pick another token, so no answer is stored. PyTorch must agree on how likely the chosen ones are.
    rounded, ours, plain = plainly_rounded(torch_model, dtype), [], []
    for prompt, result in zip(prompts * len(modes), results, strict=True):
        exact, near = (
            torch_scores.__wrapped__(model, prompt + result.token_ids)[len(prompt) - 1 :]
            for model in (torch_model, rounded)
        )
        ours.append(abs(result.score - exact.sum()))
        plain.append(np.abs(near - exact).sum())
    assert max(ours) < 1.5 * max(plain)


@pytest.mark.parametrize("name", ["gpt2", "ctrl"])
def test_scores_match_pytorch(request, checkpoint, name):
    generator, rows = request.getfixturevalue(name), random_rows([WINDOW, 1, 2, 30] * 4)
    for row, scores in zip(rows, generator.score(rows), strict=True):
        assert_close(scores, torch_scores(checkpoint(name).torch, row))
    assert generator.score("").shape == (0,) and generator.score([]) == []


@pytest.mark.parametrize(("length", "window", "stride"), [(130, None, None), (49, 48, 47), (20, 5, 1), (2, None, None)])
def test_perplexity_scores_every_token_after_the_first_once(gpt2, checkpoint, length, window, stride):
    (ids,), size, step = random_rows([length]), window or WINDOW, stride or WINDOW // 2
    # Token `at` is scored by the first window that reaches it.
    starts = [max(0, math.ceil((at + 1 - size) / step)) * step for at in range(length)]
    scores = [torch_scores(checkpoint("gpt2").torch, ids[starts[at] : at + 1])[-1] for at in range(1, length)]
    assert gpt2.perplexity(ids, window=window, stride=stride) == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


def test_control_codes(ctrl, checkpoint):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ctrl.generate("go on", control_code="Tip") == ctrl.generate("Tip go on")
    with pytest.warns(UserWarning, match="control_code: Ask, Diet, Tip"):
        ctrl.generate("tip go on")
    with pytest.raises(ValueError, match="'tip'.*Did you mean 'Tip'"):
        ctrl.generate("go on", control_code="tip")

    codes = ["Ask", "Diet", "Tip"]
    totals = [torch_scores(checkpoint("ctrl").torch, ctrl.tokenizer.encode(f"{code} go on")).sum() for code in codes]
    sources = ctrl.attribute("go on")
    assert [source.control_code for source in sources] == [codes[i] for i in np.argsort(totals)[::-1]]
    assert_close([source.score for source in sources], sorted(scipy.special.softmax(totals), reverse=True))


def test_an_empty_prompt_starts_from_the_start_token(gpt2, ctrl):
    assert gpt2.generate("") == gpt2.generate([END])
    with pytest.raises(ValueError, match="no start token"):
        ctrl.generate("")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "'temprature'.*Did you mean 'temperature'"),
        ({"max_length": 9}, "Use max_new_tokens"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"max_new_tokens": 2.5}, "max_new_tokens=2.5"),
        ({"min_new_tokens": 65, "max_new_tokens": 64}, "min_new_tokens=65.*0 to 64"),
        ({"do_sample": True, "temperature": math.nan}, "temperature=nan"),
        ({"do_sample": True, "top_p": 1.1}, "top_p=1.1"),
        ({"do_sample": True, "top_k": -1}, "top_k=-1"),
        ({"do_sample": "no"}, "do_sample='no'"),
        ({"temperature": 0.7}, "temperature applies to sampling only"),
        ({"seed": 1}, "seed applies to sampling only"),
        ({"length_penalty": 2}, "length_penalty applies to beam search only"),
        ({"num_beams": 0}, "num_beams=0"),
        ({"num_return_sequences": 2}, "num_return_sequences=2 is above num_beams=1"),
        ({"num_beams": 2, "early_stopping": "soon"}, "early_stopping='soon'"),
        ({"repetition_penalty": -1}, "repetition_penalty=-1"),
        ({"suppress_tokens": [VOCAB]}, f"suppress_tokens={VOCAB}"),
        ({"suppress_tokens": range(VOCAB)}, "whole vocabulary"),
        ({"bad_words_ids": [1, 2]}, "bad_words_ids must be a list"),
        ({"bad_words_ids": [[]]}, "empty word"),
        ({"eos_token_id": -1}, "eos_token_id=-1"),
        ({"stop_strings": [""]}, "not empty"),
        ({"stop_strings": "x" * 1001}, "1001 bytes"),
        ({"cache_salt": ""}, "cache_salt must be a text"),
        ({"control_code": "Tip"}, "is for CTRL"),
    ],
)
def test_a_bad_option_is_named_at_once(gpt2, options, message):
    for method in (gpt2.generate, gpt2.stream):
        with pytest.raises(ValueError, match=message):
            method("a", **options)


def test_what_cannot_work_says_so(gpt2):
    for call, message in [
        (lambda: gpt2.stream("a", num_beams=2), "num_beams"),
        (lambda: gpt2.stream(["a", "b"]), "takes one text"),
        (lambda: gpt2.perplexity("a"), "fewer than 2 tokens"),
        (lambda: gpt2.perplexity("abc", stride=WINDOW), f"stride={WINDOW}"),
        (lambda: jf.Generator(gpt2.model).generate("a"), "tokenizer="),
        (lambda: jf.Generator(gpt2.model).generate([1], stop_strings="a"), "tokenizer="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_ten_threads_get_the_serial_results(gpt2):
    modes = [{}, {"num_beams": 3}, *({"do_sample": True, "seed": seed} for seed in range(3))]
    jobs = [(row, modes[index % 5]) for index, row in enumerate(random_rows([3, 9, 12] * 20))]

    def run(job):
        return gpt2.generate(job[0], max_new_tokens=20, **job[1])

    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(run, jobs))
    for shared, alone in zip(together, map(run, jobs), strict=True):
        assert (shared.token_ids, shared.score) == (alone.token_ids, pytest.approx(alone.score, abs=1e-4))


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory from Linux's /proc")
def test_ten_thousand_calls_leave_memory_flat(gpt2):
    def megabytes_after(calls):
        for seed in range(calls):
            gpt2.generate("the cat", max_new_tokens=2, do_sample=True, seed=seed, temperature=1 + seed / 1e4)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    before = megabytes_after(300)
    assert megabytes_after(10_000) - before < 5


@needs_native
@pytest.mark.optimized
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_block_leaves_xla_nothing_to_compile(checkpoint, family):
    def fusions(layers):
        config = jf.load(checkpoint(family).folder).config.to_dict()
        config = {key: value for key, value in config.items() if key != "layer_types"}
        model = jf.init(
            config | {"n_layer" if family == "gpt2" else "num_hidden_layers": layers},
            head="causal-lm",
            key=jax.random.key(0),
        )
        decode = next(jf.Generator(model, cache_mb=2)._engine.preparations(32))
        return decode.func.__self__.jitted.lower(*decode.args, **decode.keywords).compile().as_text().count(" fusion(")

    assert fusions(2) == fusions(5)
