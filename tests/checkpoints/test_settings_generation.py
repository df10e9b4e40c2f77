"""generation_config.json travels with the model, and gives a generator its defaults."""

import json
import shutil

import pytest

import jaxformers as jf
from jaxformers.checkpoints.reading.generation import settings_in_effect
from jaxformers.checkpoints.writing.conversion import convert
from tests import tiny
from tests.decoding.expected import assert_same_generations, transformers_generate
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
    ("saved", "options", "in_effect"),
    [
        (SAVED, {}, {"do_sample", "temperature", "repetition_penalty"}),
        (SAVED, {"do_sample": False}, {"repetition_penalty"}),
        (SAVED, {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.0}, set()),
        ({"temperature": 0.7, "length_penalty": 2.0, "use_cache": False, "num_beams": 1}, {}, set()),
        ({"temperature": 0.7, "top_k": 0, "top_p": 1.0}, {"do_sample": True}, {"temperature", "top_k"}),
        ({"length_penalty": 0.0}, {"num_beams": 2}, {"length_penalty"}),
        ({"max_length": 30, "forced_eos_token_id": 0}, {}, {"max_length", "forced_eos_token_id"}),
        ({"max_length": 30}, {"max_new_tokens": 3}, set()),
    ],
)
def test_a_key_counts_only_where_it_changes_the_result(with_file, saved, options, in_effect):
    assert settings_in_effect(jf.load(with_file(saved)).config, options).keys() == in_effect


@pytest.mark.parametrize("family", tiny.DECODERS)
@pytest.mark.parametrize("file", [FILE, "config.json"])
def test_gpt2_and_ctrl_follow_their_settings_from_either_file(checkpoint, tmp_path, family, file):
    original, source = checkpoint(family)
    folder, settings = shutil.copytree(source, tmp_path / "source"), {"no_repeat_ngram_size": 1, "max_length": 12}
    (folder / file).write_text(json.dumps(read(folder / file) | settings))
    if file != FILE:
        (folder / FILE).unlink()
    assert_same_generations(jf.Generator(folder).generate([5, 6]), transformers_generate(original, [5, 6], **settings))


@pytest.mark.hub
@pytest.mark.parametrize("name", [GPT2, "distilbert/distilgpt2"])
def test_the_real_files_change_no_default(name):
    config = jf.load(on_hub(name)).config
    assert not any(settings_in_effect(config, options) for options in ({}, {"do_sample": True}, {"num_beams": 2}))
