"""`jf.save`, and the folders that released versions wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxformers as jf
from tests.tiny import assert_close

RELEASED = sorted((Path(__file__).parents[1] / "fixtures").glob("saved-v*"))
FOLDERS = {f"{folder.parent.name}-{folder.name}": folder for release in RELEASED for folder in release.glob("*/")}
INT8, FLOAT32, INT4 = (FOLDERS[name] for name in ("saved-v1-int8", "saved-v1-float32", "saved-v2-int4"))
TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05, "int8": 0.1, "int4": 0.5}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:.*cut to the model's limit")
@pytest.mark.parametrize("name", sorted(FOLDERS))
def test_released_folders_open_and_give_pytorchs_answers(name):
    folder = FOLDERS[name]
    expected, dtype = json.loads(folder.with_name("pytorch.json").read_text()), folder.name
    model = jf.load(folder)
    if model.head_name == "embedding":
        values = jf.Embedder(folder).embed(expected["text"])
    else:
        values = model(**jf.load_tokenizer(folder)(expected["text"])).logits[0, -1, :32]
    assert model.dtype == dtype
    assert_close(values, expected[dtype], TOLERANCES[dtype])


@pytest.mark.parametrize("name", sorted(FOLDERS))
def test_a_round_trip_is_exact_and_in_todays_format(name, tmp_path):
    source = FOLDERS[name]
    model = jf.load(source)
    jf.save(model, tmp_path / "new" / "model", tokenizer=jf.load_tokenizer(source))
    again = jf.load(tmp_path / "new" / "model")
    chex.assert_trees_all_equal(again, model, strict=True)
    assert np.array_equal(again([[5, 6, 7]]).last_hidden_state, model([[5, 6, 7]]).last_hidden_state)
    assert contents(tmp_path / "new" / "model").keys() == contents(source).keys()
    version = json.loads((tmp_path / "new" / "model" / "jaxformers.json").read_text())["format_version"]
    assert version == 2


@pytest.mark.parametrize("source", [INT8, INT4, FLOAT32], ids=["int8", "int4", "float32"])
def test_a_loaded_model_does_not_depend_on_the_users_files(source, tmp_path):
    jf.save(jf.load(source), tmp_path, tokenizer=jf.load_tokenizer(source))
    encoder = jf.Encoder(tmp_path)
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:  # In place, as cp writes.
            stream.write(bytes(file.stat().st_size))
    chex.assert_trees_all_equal(encoder.model.backbone, jf.load(source).backbone)
    assert np.array_equal(encoder.encode("a"), jf.Encoder(source).encode("a"))


def test_a_saved_folder_takes_another_dtype_or_no_head():
    assert jf.load(FLOAT32, dtype="int8").dtype == "int8" and jf.load(INT8, head=None).head is None
    with pytest.raises(ValueError, match="int8 model cannot become float32"):
        jf.load(INT8, dtype="float32")
    with pytest.raises(ValueError, match="int4 model cannot become int8"):
        jf.load(INT4, dtype="int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3.*up to 2"),
        ({"block_size": 64}, "block_size=64"),
        ({"head": "x"}, "'x'"),
    ],
)
def test_an_unknown_format_is_refused_by_name(change, message, tmp_path):
    manifest = shutil.copytree(INT8, tmp_path / "copy") / "jaxformers.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        jf.load(manifest.parent)


def test_nothing_is_replaced_unless_told_and_then_only_a_model(tmp_path):
    folder, model = shutil.copytree(FLOAT32, tmp_path / "model"), jf.load(INT8)
    with pytest.raises(ValueError, match="overwrite=True"):
        jf.save(model, folder)
    assert contents(folder) == contents(FLOAT32)
    jf.save(model, folder, overwrite=True)
    assert jf.load(folder).dtype == "int8" and list(tmp_path.iterdir()) == [folder]
    with pytest.raises(ValueError, match="not a saved model"):
        jf.save(model, tmp_path, overwrite=True)


# Forks once for each line that a save runs in the files that write, and kills the child at that line.
KILLER = """
import itertools, os, shutil, signal, sys, jax, jaxformers as jf
source, old, root = sys.argv[1:]
model, tokenizer, save = jax.device_get(jf.load(source)), jf.load_tokenizer(source), jf.save
for step in itertools.count():
    for name in ("new", "replaced"):
        target = f"{root}/{name}-{step}/model"
        if name == "replaced":
            shutil.copytree(old, target)
        if not os.fork():
            lines = itertools.count()
            def trace(frame, event, argument):
                code = frame.f_code
                if code.co_filename.endswith(("atomic.py", "quantized_files.py")) or code.co_name == "write_json":
                    if code.co_name != "<dictcomp>" and next(lines) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return trace
            sys.settrace(trace)
            save(model, target, tokenizer=tokenizer, overwrite=True)
            os._exit(0)
        status = os.wait()[1]
    if status != signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's atomic exchange")
def test_a_kill_at_any_line_leaves_the_old_folder_the_new_one_or_none(tmp_path):
    subprocess.run([sys.executable, "-W", "ignore", "-c", KILLER, INT8, FLOAT32, tmp_path], check=True)
    jf.save(jf.load(INT8), tmp_path / "whole", tokenizer=jf.load_tokenizer(INT8))
    states = {"new": contents(tmp_path / "whole"), "old": contents(FLOAT32), "none": None}

    def state(folder):
        found = contents(folder) if folder.exists() else None
        return next((name for name, known in states.items() if known == found), "damaged")

    assert {state(run / "model") for run in tmp_path.glob("new-*")} == {"none", "new"}
    assert {state(run / "model") for run in tmp_path.glob("replaced-*")} == {"old", "new"}


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_full_disk_leaves_the_old_folder_and_no_draft(tmp_path):
    import resource

    folder, model = shutil.copytree(FLOAT32, tmp_path / "model"), jf.load(INT8)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        for target in (folder, tmp_path / "new"):
            with pytest.raises(OSError, match="weights.safetensors"):
                jf.save(model, target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [folder] and contents(folder) == contents(FLOAT32)
