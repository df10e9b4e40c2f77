"""Random weights, held to a constraint. jsonschema and `re` judge the results."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pydantic
import pytest

import jaxformers as jf
from benchmarks.schemas import SCHEMAS
from jaxformers.decoding import multi_step
from tests.chat_models import ASKED, chat_model
from tests.compiles import compiled_programs
from tests.resources import on_hub

SAMPLED = {"do_sample": True, "top_k": 0, "seed": 0}
SMALL = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["\xb0C", "\u4e2d"]},
        "values": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["unit", "values"],
}


@pytest.fixture(scope="module")
def generator(checkpoint, tmp_path_factory):
    return chat_model(checkpoint, tmp_path_factory.mktemp("bytes"), "llama")


@pytest.fixture(scope="module")
def with_spaces(checkpoint):
    """Its tokenizer is of SentencePiece's kind, which drops a reply's first space."""
    return jf.Generator(checkpoint("llama").folder)


def check_schemas(generator, prompt, count, **options):
    finished = 0
    for schema in SCHEMAS.values():
        for result in generator.generate(prompt(schema), json_schema=schema, num_return_sequences=count, **options):
            if result.finish_reason == "stop":
                jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
                finished += 1
            assert result.parsed == (json.loads(result.text) if result.finish_reason == "stop" else None)
    return finished


def test_every_finished_reply_meets_its_schema(generator):
    closing = {tuple(generator.tokenizer.encode(mark)): 4 for mark in '"]},'}
    assert check_schemas(generator, lambda _: "a", 3, sequence_bias=closing, max_new_tokens=200, **SAMPLED) > 50


@pytest.mark.hub
@pytest.mark.sweep
def test_so_does_a_real_models():
    generator = jf.Generator(on_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), dtype="int8")

    def prompt(schema):
        return [{"role": "user", "content": f"Give one example of {json.dumps(schema)}"}]

    assert check_schemas(generator, prompt, 2, max_new_tokens=200, **SAMPLED) > 30


def test_a_pydantic_class_gives_an_instance(generator):
    class Inner(pydantic.BaseModel):
        ok: bool

    class Outer(pydantic.BaseModel):
        inner: Inner
        size: int = pydantic.Field(ge=3, le=5)

    class Choosy(Inner):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("never good enough")

    result = generator.generate("a", json_schema=Outer, **SAMPLED)
    assert result.parsed == Outer(**json.loads(result.text))
    with pytest.warns(UserWarning, match="never good enough"):
        assert generator.generate("a", json_schema=Choosy).parsed is None


@pytest.mark.parametrize(
    ("constraint", "texts"),
    [
        ({"choices": ["no", "none", "\U0001f600 \xe9", '"\\\n', ""]}, None),
        ({"choices": [" a", "a", "</s>"]}, None),
        ({"regex": "(a/b|\u4e2d)\n?"}, ["a/b", "a/b\n", "\u4e2d", "\u4e2d\n"]),
        ({"grammar": 'start: "(" item ")"\nitem: "the" | "cat"'}, ["(the)", "(cat)"]),
    ],
)
def test_each_text_can_be_written_and_no_other(generator, with_spaces, constraint, texts):
    for model, prompt in ((generator, "a"), (with_spaces, "a"), (with_spaces, ASKED)):
        results = model.generate(prompt, num_return_sequences=64, temperature=50, **constraint, **SAMPLED)
        assert {(one.text, one.finish_reason) for one in results} == {
            (text, "stop") for text in texts or constraint["choices"]
        }


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoders_and_beams(checkpoint, model_type):
    generator = jf.Generator(checkpoint(model_type).folder)
    options = {"forced_bos_token_id": 0} if model_type == "bart" else {}
    assert re.fullmatch(r"[a-c]{3} \.", generator.generate("the cat", regex=r"[a-c]{3} \.", **options).text)
    results = generator.generate("the cat", choices=["a", "b c"], num_beams=8, num_return_sequences=8, **options)
    assert {one.text for one in results} == {"a", "b c"} and len(results) == 8


def test_greedy_search_takes_the_likeliest_allowed_token(generator):
    digits = [generator.tokenizer.encode(digit)[0] for digit in "0123456789"]
    ids = generator.tokenizer.encode("a")
    for _ in range(20):
        logits = np.asarray(generator.model(np.pad(ids, (0, 21 - len(ids)))).logits)[len(ids) - 1]
        ids.append(digits[logits[digits].argmax()])
    assert generator.generate("a", regex=r"\d{20}").token_ids[:-1] == ids[1:]


def test_neither_drafts_a_loop_neighbours_nor_a_preemption_change_a_text(generator, checkpoint, tmp_path, monkeypatch):
    schema = {"type": "array", "items": SMALL, "minItems": 3, "maxItems": 4}
    options = {"json_schema": schema, "num_return_sequences": 3, "repetition_penalty": 1.2, **SAMPLED}

    def texts(generator):
        return [one.text for one in generator.generate("a", **options)]

    accepted, usual, free = generator._engine.speculation.accepted, texts(generator), generator.generate("b", **SAMPLED)
    assert generator._engine.speculation.accepted > accepted
    assert "".join(generator.stream("a", **options | {"num_return_sequences": 1})) == usual[0]
    with ThreadPoolExecutor(2) as threads:
        beside = threads.submit(lambda: [generator.generate("b", **SAMPLED).text for _ in range(3)])
        assert (texts(generator), beside.result()) == (usual, [free.text] * 3)
    plain = chat_model(checkpoint, tmp_path, "llama")
    plain._engine.speculation.drafters.clear()
    scheduler = plain._engine._schedulers[0]
    scheduler.limits = scheduler.limits._replace(pages=12)
    monkeypatch.setattr(multi_step, "loop_for", lambda *_: None)
    assert texts(plain) == usual


def test_ctrl_c_within_a_loop_of_steps_reaches_the_caller(generator, monkeypatch):
    def interrupted(*given):
        raise KeyboardInterrupt

    usual = generator.generate("a", regex=r"\d{20}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(multi_step.GuidedSteps, "__call__", interrupted)
        generator.generate("a", regex=r"\d{20}")
    assert generator.generate("a", regex=r"\d{20}") == usual


def test_the_grammar_wins_over_every_ban(generator):
    (yes,), end = generator.tokenizer.encode("y"), generator.tokenizer.eos_token_id
    bans = [
        {"suppress_tokens": [yes]},
        {"min_new_tokens": 9},
        {"no_repeat_ngram_size": 1},
        {"top_k": 1, "do_sample": True},
    ]
    bans += [
        {"sequence_bias": {(yes,): -np.inf, (end,): 100}},
        {"logits_processor": lambda ids, logits: logits - np.inf},
    ]
    for options in bans:
        result = generator.generate("a", regex="y{3}", **options)
        assert (result.text, result.finish_reason) == ("yyy", "stop") and np.isfinite(result.score)
    assert generator.generate("a", regex="yy?[yz]{5}", suppress_tokens=[yes]).text == "yzzzzz"


def test_spare_ids_are_never_allowed_and_each_end_token_ends_a_value(generator):
    spare, ends = generator.tokenizer.vocab_size + 1, [299, generator.tokenizer.eos_token_id]
    for end in ends:
        result = generator.generate("a", regex="(?s:.){2,}", sequence_bias={(spare,): 100, (end,): 50})
        assert spare not in result.token_ids and result.token_ids[-1] == end and len(result.text) == 2
    endless = generator.generate("a", json_schema=SMALL, eos_token_id=None)
    assert endless.finish_reason == "stop" and endless.parsed is not None


def test_a_cut_reply_says_so_and_has_no_value(generator):
    number = {"type": "integer", "minimum": 100}
    for options, reason in (({"max_new_tokens": 2}, "length"), ({"stop_strings": list("0123456789")}, "stop")):
        result = generator.generate("a", json_schema=number, **options)
        assert (result.finish_reason, result.parsed) == (reason, None)
    assert generator.generate("a", json_schema={"const": 7}, max_new_tokens=1).parsed == 7


def test_white_space_cannot_fill_the_budget(generator):
    eager = {tuple(generator.tokenizer.encode(space)): 100 for space in " \n\t"}
    result = generator.generate(
        "a", json_schema=SMALL | {"x-guidance": {"whitespace_flexible": True}}, sequence_bias=eager
    )
    assert result.text == json.dumps(result.parsed, ensure_ascii=False)


def test_a_constraint_compiles_nothing_after_a_warm_up(checkpoint):
    generator = jf.Generator(checkpoint("llama").folder, max_length=32, cache_mb=1)
    generator.warm_up()
    with compiled_programs() as compiled:
        generator.generate(["a", "b"], regex="the cat[a-c]{5}")
    assert not compiled


def test_what_generators_of_schemas_write_and_restricts_nothing(generator):
    wide = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    vast = {"type": "number", "minimum": -1.797e308, "maximum": 1.797e308}
    record = {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0}
    for schema in (wide, vast, record):
        ending = {(generator.tokenizer.eos_token_id,): 5}
        jsonschema.validate(generator.generate("a", json_schema=schema, sequence_bias=ending).parsed, schema)


def test_a_long_fixed_stretch_is_written_whole(generator):
    text = "caf\xe9 \u4e2d" * 100
    assert generator.generate("a", choices=[text]).text == text


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"minimum": 2, "maximum": 1, "type": "integer"}}, "minimum"),
        ({"json_schema": {"multipleOf": 999_983}}, "multipleOf"),
        ({"json_schema": nested(100)}, "limit of 64 levels"),
        ({"json_schema": {"enum": ["a" * 200_000]}}, "limit is 200,000"),
        ({"json_schema": {"pattern": "a?" * 20_000}}, "limit is 20,000"),
        (
            {"json_schema": {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}},
            "limit is 1,000",
        ),
        ({"json_schema": {"properties": dict.fromkeys(range(1001), True)}}, "1,001 properties"),
        ({"json_schema": {"enum": [2**53 + 1]}}, "enum has an integer beyond"),
        ({"regex": "(?x) a # first\n b"}, "on one line"),
        ({"json_schema": {"type": "integer", "minimum": "1"}}, "minimum"),
        ({"json_schema": {"type": "Object"}}, "Object"),
        ({"json_schema": "{}"}, "a dict or a pydantic class"),
        ({"grammar": "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(1500))}, "limit is 1,000"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "half of a character"),
        ({"choices": "yes"}, "a list of texts"),
        ({"choices": []}, "a list of texts"),
        ({"regex": "a", "choices": ["a"]}, "one constraint"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(generator, options, message):
    with pytest.raises(jf.InputError, match=message):
        generator.generate("a", **options)


def test_a_text_that_the_vocabulary_cannot_spell_is_an_error(checkpoint):
    generator = jf.Generator(checkpoint("t5").folder)
    for pattern in (r"\{", r"[ab]{4}\{x"):
        with pytest.raises(jf.InputError, match="no token of this model"):
            generator.generate("a", regex=pattern)
    with pytest.raises(jf.InputError, match="rewrites"):
        jf.Generator(checkpoint("ctrl").folder).generate([5], regex="a")
