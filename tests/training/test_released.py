"""Adapters and training folders that earlier releases wrote still load and resume."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import jaxformers as jf
from tests import tiny
from tests.fixtures.make_trained import BASE, DATA, STEPS_SAVED, train
from tests.fixtures.make_verbatim import VERBATIM, VERBATIM_RUNS

FIXTURES = Path(__file__).parents[1] / "fixtures"


def each(pattern):
    return pytest.mark.parametrize("folder", sorted(FIXTURES.glob(pattern)), ids=lambda folder: folder.name)


@each("adapted-v*")
def test_a_stored_adapter_that_came_from_peft_gives_pefts_logits(folder):
    model = jf.training.load_lora(jf.load(FIXTURES / "trained-v1/base"), folder / "adapter.safetensors")
    answer = json.loads((folder / "peft.json").read_text())
    tiny.assert_close(model(answer["ids"]).logits, answer["logits"], 1e-4)


@each("trained-v*")
def test_a_stored_adapter_gives_the_logits_that_it_gave_when_saved(folder):
    model = jf.training.load_lora(jf.load(folder / "base"), folder / "adapter.safetensors")
    stored = load_file(folder / "adapter.safetensors")
    for name, weight in jf.training.trainable(model).items():
        tiny.assert_close(weight, stored[name], 0)
    released = json.loads((folder / "released.json").read_text())
    tiny.assert_close(model(**jf.load_tokenizer(BASE)(DATA["text"])).logits, released["adapter_logits"], 1e-4)


@each("trained-v*")
def test_a_stored_run_resumes_as_its_own_release_would_have(folder, tmp_path):
    steps = []
    run = shutil.copytree(folder / "run", tmp_path / "run")
    result = train(jf.load(folder / "base"), folder=run, on_step=lambda step, loss: steps.append(step))
    released = json.loads((folder / "released.json").read_text())
    assert steps == list(range(STEPS_SAVED + 1, len(released["losses"]) + 1))
    tiny.assert_close(result.losses, released["losses"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", VERBATIM_RUNS)
def test_a_run_that_began_without_end_tokens_or_a_wide_head_goes_on_as_it_began(name, tmp_path):
    steps, run = [], shutil.copytree(VERBATIM / name, tmp_path / "run")
    result = VERBATIM_RUNS[name](folder=run, on_step=lambda step, loss: steps.append(step))
    assert steps[0] == STEPS_SAVED + 1
    tiny.assert_close(result.losses, json.loads((run / "released.json").read_text()), 2e-3)


def test_an_adapter_is_written_in_todays_format(tmp_path):
    stored = FIXTURES / "trained-v1/adapter.safetensors"
    model = jf.training.load_lora(jf.load(FIXTURES / "trained-v1/base"), stored)
    jf.training.save_lora(model, tmp_path / "adapter.safetensors")
    files = (tmp_path / "adapter.safetensors", FIXTURES / "adapted-v2/adapter.safetensors", stored)
    written, second, first = (safe_open(file, "numpy").metadata()["format"] for file in files)
    assert written == second != first
