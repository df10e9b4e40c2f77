"""The tests' own machinery: stored answers are the right ones or none, and CI refuses an unlisted skip."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import answers, resources, stand_ins, tiny
from tests.resources import needs_pytorch


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """`new_run(pytorch, recording)` stores what was recorded so far in a folder of its own, and starts afresh."""

    def new_run(pytorch, recording=False):
        if answers.recording:
            answers.save(drop_unused=False)
        monkeypatch.setattr(answers, "_computed", {})
        monkeypatch.setattr(answers, "recording", recording)
        for module in (resources, stand_ins):
            monkeypatch.setattr(module, "has_pytorch", lambda: pytorch)

    monkeypatch.setattr(answers, "FOLDER", tmp_path / "answers")
    monkeypatch.setattr(answers, "recording", False)
    answers._stored.cache_clear()
    yield new_run
    answers._stored.cache_clear()


def test_an_answer_is_given_only_for_its_inputs_and_a_stale_one_fails(new_run):
    factor = 2.0
    scaled = answers.recorded(lambda x, shift=0: x * factor + shift)
    new_run(pytorch=True, recording=True)
    scaled(np.arange(3))

    factor = 2.01
    new_run(pytorch=False)
    assert scaled(np.arange(3)).tolist() == [0, 2, 4]
    for call in (lambda: scaled(np.arange(1, 4)), lambda: scaled(np.arange(3), shift=1)):
        with pytest.raises(answers.NotRecordedError, match="make answers"):
            call()

    new_run(pytorch=True)
    assert scaled(np.ones(1)).tolist() == [2.01]
    with pytest.raises(AssertionError, match="stale"):
        scaled(np.arange(3))


@needs_pytorch
@pytest.mark.parametrize("model_type", [name for name in tiny.FAMILIES if tiny.main_head(name).endswith("-lm")])
def test_a_checkpoint_made_without_pytorch_is_the_one_that_transformers_wrote(new_run, tmp_path_factory, model_type):
    new_run(pytorch=True, recording=True)
    live = stand_ins.make(tmp_path_factory.mktemp("live"), model_type)
    expected = tiny.torch_outputs(live.torch, [[5, 6]])["logits"]
    changed = copy.deepcopy(live.torch)
    changed.get_input_embeddings().weight.data[5] = 1
    assert not np.allclose(tiny.torch_outputs(changed, [[5, 6]])["logits"], expected)

    new_run(pytorch=False)
    again = stand_ins.make(tmp_path_factory.mktemp("again"), model_type)
    files, their_files = ({path.name: path.read_bytes() for path in one.folder.iterdir()} for one in (again, live))
    assert files == their_files
    assert np.array_equal(tiny.torch_outputs(again.torch, [[5, 6]])["logits"], expected)
    with pytest.raises(answers.NotRecordedError):
        stand_ins.make(tmp_path_factory.mktemp("other"), model_type, seed=1)


SKIPPING = """
import pytest
def test_listed(): pytest.skip("Salesforce/ctrl is unavailable: 404")
def test_another_model(): pytest.skip("openai-community/gpt2 is unavailable: 404")
def test_pytorch(): pytest.skip("torch is not installed")
@pytest.mark.skip(reason="later")
def test_marked(): pass
@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


def test_an_unlisted_skip_fails_in_a_worker(tmp_path):
    (tmp_path / "test_some.py").write_text(SKIPPING)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('an_absent_module')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "-p", "xdist.plugin", "-n1", "--strict-skips"]
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert ran.returncode == 1 and "3 failed, 1 skipped, 2 errors" in ran.stdout, ran.stdout + ran.stderr
