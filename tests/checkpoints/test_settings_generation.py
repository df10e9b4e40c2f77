"""generation_config.json travels with the model, and what a call leaves out of it is named."""

import json
import re
import shutil
import warnings

import pytest

import jaxformers as jf
from jaxformers.checkpoints.writing.conversion import convert
from tests import tiny
from tests.resources import GPT2, on_hub, reference

FILE = "generation_config.json"
SAVED = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.3, "eos_token_id": [5, 6], "mine": {"a": [1]}}


@pytest.fixture
def with_file(checkpoint, tmp_path):
    def copy(content):
        folder = shutil.copytree(checkpoint("gpt2").folder, tmp_path / "source")
        (folder / FILE).write_text(json.dumps(content))
        return folder

    return copy


def read(path):
    return json.loads(path.read_text())


def warned_keys(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [set(re.findall(r"(\w+)=", str(one.message))) for one in caught if "generation_config" in str(one.message)]


def test_saving_exporting_and_converting_keep_the_file(with_file, tmp_path):
    jf.save(jf.load(with_file(SAVED)), tmp_path / "saved")
    jf.export(jf.load(tmp_path / "saved"), tmp_path / "exported")
    options = {"dtype": None, "head": "auto", "calibration": None, "overwrite": False, "progress": lambda _: None}
    convert(str(tmp_path / "exported"), str(tmp_path / "converted"), "jaxformers", **options)
    assert [read(tmp_path / name / FILE) for name in ("saved", "exported", "converted")] == [SAVED] * 3
    back = reference("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert back.generation_config.temperature == 0.7
    assert not {"temperature", "mine"} & read(tmp_path / "exported/config.json").keys()


def test_a_live_models_settings_are_kept(tmp_path):
    original = tiny.build("gpt2")
    original.generation_config.update(do_sample=True, top_p=0.8)
    original.save_pretrained(tmp_path / "theirs")
    jf.export(jf.from_torch(original), tmp_path / "ours")
    assert read(tmp_path / "ours" / FILE) == read(tmp_path / "theirs" / FILE)


def test_an_overridden_end_token_outlives_an_export(with_file, tmp_path):
    jf.export(jf.load(with_file(SAVED), config={"eos_token_id": 9}), tmp_path / "out")
    assert reference("transformers").GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 9


@pytest.mark.parametrize(
    ("saved", "options", "expected"),
    [
        (SAVED, {}, {"do_sample", "temperature", "repetition_penalty"}),
        (SAVED, {"do_sample": False}, {"repetition_penalty"}),
        (SAVED, {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.0}, None),
        ({"temperature": 0.7, "length_penalty": 2.0, "use_cache": False, "num_beams": 1}, {}, None),
        ({"temperature": 0.7, "top_k": 0, "top_p": 1.0}, {"do_sample": True}, {"temperature", "top_k"}),
        ({"length_penalty": 0.0}, {"num_beams": 2}, {"length_penalty"}),
        ({"max_length": 30, "forced_eos_token_id": 0}, {}, {"max_length", "forced_eos_token_id"}),
        ({"max_length": 30}, {"max_new_tokens": 3}, None),
    ],
)
def test_one_warning_names_what_is_left_out(with_file, saved, options, expected):
    generator = jf.Generator(with_file(saved))
    assert warned_keys(lambda: [generator.generate([], **options) for _ in range(2)]) == [expected] * bool(expected)


def test_without_the_file_an_older_configs_keys_count(with_file):
    folder = with_file({})
    (folder / FILE).unlink()
    (folder / "config.json").write_text(json.dumps(read(folder / "config.json") | {"no_repeat_ngram_size": 2}))
    assert reference("transformers").GPT2LMHeadModel.from_pretrained(folder).generation_config.no_repeat_ngram_size == 2
    assert warned_keys(lambda: jf.Generator(folder).stream("a")) == [{"no_repeat_ngram_size"}]


@pytest.mark.hub
@pytest.mark.parametrize("name", [GPT2, "distilbert/distilgpt2"])
def test_the_real_files_give_no_warning(name):
    generator = jf.Generator(on_hub(name))
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        assert warned_keys(lambda options=options: generator.generate([], **options)) == []
