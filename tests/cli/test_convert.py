import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers.checkpoints.writing import conversion, turbo
from jaxformers.cli import main
from tests import tiny
from tests.checkpoints.formats import state_of, write
from tests.resources import reference

IDS = np.array(tiny.random_rows([7, 7]))
ROOT = Path(__file__).parents[2]


def convert(source, output, *options):
    return main(["convert", str(source), "--output", str(output), *map(str, options)])


@pytest.mark.parametrize(("format", "dtype"), [("jaxformers", "bfloat16"), ("pytorch", "float32")])
def test_a_folder_keeps_its_head_and_tokenizer(checkpoint, tmp_path, capsys, format, dtype):
    original, folder = checkpoint("bert")
    assert convert(folder, tmp_path / "out", "--format", format, "--dtype", dtype) == 0
    out, err = capsys.readouterr()
    assert "logits: largest error" in out and "[4/4] Checking" in err
    model = jf.load(tmp_path / "out")
    assert (model.dtype, model.head_name) == (dtype, "masked-lm")
    assert tiny.cosines(model(IDS).logits, tiny.torch_outputs(original, IDS)["logits"]).min() > 0.999
    assert (tmp_path / "out" / "vocab.txt").read_bytes() == (folder / "vocab.txt").read_bytes()


def test_single_files_are_chosen_by_their_suffix(checkpoint, tmp_path):
    original, folder = checkpoint("bert", None)
    assert convert(folder, tmp_path / "a.npz") == 0
    assert convert(tmp_path / "a.npz", tmp_path / "b.stablehlo") == 0
    assert convert(tmp_path / "a.npz", tmp_path / "c") == 0
    assert [path.is_file() for path in sorted(tmp_path.iterdir())] == [True, True, False]
    tiny.assert_close(jf.load(tmp_path / "c")(IDS).pooler_output, tiny.torch_outputs(original, IDS)["pooler_output"])


def test_int8_is_calibrated_on_the_file(checkpoint, tmp_path, monkeypatch):
    (original, folder), file, seen = checkpoint("gpt2"), tmp_path / "texts.csv", []
    texts = ["The cat, it sat on a mat by the door.", "Is 17 a prime? Yes: quite so."]
    file.write_text(f'id,body\n1,"{texts[0]}"\n2,\n3,{texts[1]}\n')
    monkeypatch.setattr(conversion, "quantize", lambda m, given, **k: seen.append(given) or jf.quantize(m, given, **k))
    assert convert(folder, tmp_path / "out", "--dtype", "int8", "--calibration", file, "--column", "body") == 0
    model = jf.load(tmp_path / "out")
    assert seen == [texts] and model.dtype == "int8"
    assert tiny.cosines(model(IDS).logits, tiny.torch_outputs(original, IDS)["logits"]).min() > 0.99


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_nothing_is_overwritten_without_leave(checkpoint, tmp_path, capsys, name):
    folder, output = checkpoint("bert", None).folder, tmp_path / name
    assert convert(folder, output) == 0
    assert convert(folder, output) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert convert(output, output, "--overwrite") == 1
    assert "also the source" in capsys.readouterr().err
    assert convert(checkpoint("bert", None, hidden_act="relu").folder, output, "--overwrite") == 0
    assert jf.load(output).config.hidden_act == "relu"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dtype", "int8", "--format", "pytorch"], "cannot hold an int8 model"),
        (["--format", "turbo-npz"], "only BERT"),
        (["--calibration", "texts.txt"], "Add --dtype int8"),
        (["--dtype", "int8", "--calibration", "absent.txt"], "no file absent.txt"),
        (["--head", "masked-lm"], "head='masked-lm' is not supported"),
    ],
)
def test_bad_options_write_nothing(checkpoint, tmp_path, capsys, options, message):
    assert convert(checkpoint("gpt2").folder, tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_the_check_catches_a_faulty_writer(checkpoint, tmp_path, capsys, monkeypatch):
    save = np.save
    monkeypatch.setattr(turbo.np, "save", lambda file, array: save(file, array.T if array.shape == (32, 32) else array))
    assert convert(checkpoint("bert", None).folder, tmp_path / "out.npz") == 1
    assert "nothing was written" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_result_past_its_tolerance_is_not_written(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(conversion.TOLERANCES, "bfloat16", 0.002)  # Less than one rounding can cost.
    assert convert(checkpoint("bert").folder, tmp_path / "out", "--dtype", "bfloat16") == 1
    assert "past the tolerance of 0.002, so nothing was written" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_check_catches_an_overflow(checkpoint, tmp_path, capsys):
    original = checkpoint("bert", None).torch
    state = state_of(original)
    state["encoder.layer.0.output.dense.weight"][0, 0] = 1e6
    source = write(tmp_path / "source", "safetensors", state, original.config)
    assert convert(source, tmp_path / "out", "--dtype", "float16") == 1
    assert "feed_forward.down.weight holds a value of size 1e+06" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


STOP_AFTER_THE_WEIGHTS = """
import os, sys, time
from jaxformers.checkpoints.writing import saved
from jaxformers.cli import main
saved.write_json = lambda *_: (os.kill(os.getpid(), int(sys.argv[1])), time.sleep(60))
main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "drafts"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_an_interruption_leaves_nothing_that_looks_finished(tmp_path, stop, drafts):
    arguments = [str(stop.value), "convert", ROOT / "tests/fixtures/flax/bert", "-o", tmp_path / "out"]
    run = subprocess.run([sys.executable, "-c", STOP_AFTER_THE_WEIGHTS, *arguments], capture_output=True, text=True)
    assert run.returncode != 0 and "[3/4]" in run.stderr
    left = list(tmp_path.iterdir())
    assert len(left) == drafts
    for draft in left:
        assert draft.name.startswith(".") and draft.suffix == ".partial"
        with pytest.raises(ValueError, match="has no file"):
            jf.load(draft)


@pytest.mark.parametrize("script", ["bert", "gpt2", "ctrl", "flax_checkpoint"])
def test_the_scripts_run(checkpoint, tmp_path, monkeypatch, script):
    if script in ("bert", "gpt2"):  # These two call PyTorch themselves.
        reference("torch")
    original, source = checkpoint("bert" if script == "flax_checkpoint" else script)
    if script == "flax_checkpoint":
        folder, source = source, write(tmp_path / "flax", "msgpack", state_of(original), original.config)
        shutil.copy(folder / "vocab.txt", source)
    monkeypatch.setattr(sys, "argv", [script, str(source), str(tmp_path / "out")])
    runpy.run_path(str(ROOT / "convert" / f"{script}.py"), run_name="__main__")
    logits = jf.load(tmp_path / "out")(IDS).logits
    assert tiny.cosines(logits, tiny.torch_outputs(original, IDS)["logits"]).min() > 0.999
