"""A damaged or hostile checkpoint gets an error that names the fault."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxformers as jf
from jaxformers.errors import CheckpointError
from jaxformers.models.registry import ARCHITECTURES
from tests import tiny
from tests.checkpoints.formats import FORMATS, SHARDED, state_of, weights_path, write
from tests.resources import reference

every_format = pytest.mark.parametrize("format", FORMATS)
OURS = ("saved", "saved-int8")


@pytest.fixture
def original(checkpoint):
    return checkpoint("bert", None).torch


@pytest.fixture(scope="module")
def intact(checkpoint, tmp_path_factory):
    """`intact(format)` writes a new folder, and gives the path of its weights."""

    def make(format):
        (original, source), folder = checkpoint("bert", None), tmp_path_factory.mktemp(format)
        if format not in OURS:
            return weights_path(write(folder, format, state_of(original), original.config), format)
        model = jf.load(source)
        jf.save(jf.quantize(model, tiny.random_rows([9])) if format == "saved-int8" else model, folder)
        return folder / "weights.safetensors"

    return make


@every_format
def test_missing_misshapen_and_unknown_tensors_are_named_together(original, tmp_path, format):
    state = state_of(original)
    del state["encoder.layer.1.output.dense.bias"]
    state["pooler.dense.bias"] = np.zeros(5, np.float32)
    state["embeddings.LayerNorm.bias"] = np.zeros(tiny.WIDTH, np.int32)
    state["gamma.adapter.bias"] = np.zeros(5, np.float32)
    with pytest.raises(CheckpointError) as caught:
        jf.load(write(tmp_path, format, state, original.config))
    for part in (
        "1 missing: encoder.layer.1.output.dense.bias",
        "2 misshapen",
        "pooler.dense.bias is float32[5], not float[32]",
        "1 unknown: gamma.adapter.bias",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("format", [*FORMATS, *OURS])
def test_a_cut_file_a_pointer_and_a_missing_file_are_named(intact, format):
    file = intact(format)
    whole, pointer = file.read_bytes(), b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    for content, fault in ((whole[:-9], "damaged"), (whole[:40], "damaged"), (b"", "damaged"), (pointer, "a Git LFS")):
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"{file.name} is {fault}"):
            jf.load(file.parent)
    file.unlink()
    with pytest.raises(CheckpointError, match=f"has no .*{file.name}"):
        jf.load(file.parent)


@pytest.mark.parametrize("format", SHARDED)
def test_an_index_cannot_point_outside_its_folder(intact, format, tmp_path):
    file = intact(format)
    outside, index = Path(shutil.move(file, tmp_path)), next(file.parent.glob("*.index.json"))
    placed = index.read_text()
    for name in (str(outside), f"../{tmp_path.name}/{file.name}", f"..\\{file.name}"):
        index.write_text(placed.replace(f'"{file.name}"', json.dumps(name)))
        with pytest.raises(CheckpointError, match=f"{file.name}', which is outside its folder"):
            jf.load(file.parent)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("format", ["bin", "old-bin"])
def test_a_pickle_may_hold_only_tensors(intact, original, format):
    file, state = intact(format), original.state_dict()
    mark = file.with_name("ran")
    for content, named in (
        ({**state, "code": Touches(mark)}, "getattr|pathlib"),
        (original, "BertModel"),
        ({**state, "epoch": 3}, r"'epoch' \(int\)"),
        ({"model": state}, "'model'"),
        (list(state.values()), "a list"),
    ):
        reference("torch").save(content, file, _use_new_zipfile_serialization=format == "bin")
        with pytest.raises(CheckpointError, match=f"holds .*({named}).*only named tensors"):
            jf.load(file.parent)
    assert not mark.exists()


def test_an_npz_runs_no_pickle(intact):
    file = intact("npz")
    np.savez(file, code=np.array([Touches(file.with_name("ran"))], object))
    with pytest.raises(CheckpointError, match="Object arrays"):
        jf.load(file)
    assert not file.with_name("ran").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"vocab_size": 10**15}, "vocab_size=1000000000000000"),
        ({"num_labels": 10**12}, "num_labels=1000000000000"),
        ({"hidden_size": -32}, "hidden_size=-32"),
        ({"vocab_size": 2**24, "hidden_size": 2**16, "num_hidden_layers": 512}, r"not float\[65536"),
        ({"model_type": "mamba"}, f"'mamba', which is not supported. Supported: {', '.join(ARCHITECTURES)}"),
    ],
)
def test_absurd_sizes_and_other_architectures_are_refused_quickly(original, tmp_path, change, named):
    write(tmp_path, "safetensors", state_of(original), original.config.to_dict() | change)
    start = time.process_time()
    with pytest.raises(CheckpointError, match=named):
        jf.load(tmp_path)
    assert time.process_time() - start < 5


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "int8", "embedding", "x" * 300]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def damage(data, file):
    """Says whether the damage is of a kind that no model survives."""
    content = bytearray(file.read_bytes())
    kind = data.draw(st.sampled_from(["delete", "cut", "flip", *["edit"] * 4 * (file.suffix == ".json")]))
    if kind == "delete":
        file.unlink()
        return True
    if kind == "cut":
        del content[data.draw(st.integers(0, len(content) - 2)) :]
    elif kind == "flip":
        # Headers are at the start and zip directories at the end.
        for place in data.draw(st.lists(st.integers(-300, 3000), min_size=1, max_size=4)):
            content[place % len(content)] ^= data.draw(st.integers(1, 255))
    else:
        inner = whole = json.loads(content)
        while isinstance(inner[key := data.draw(st.sampled_from(sorted(inner)))], dict) and inner[key]:
            if not data.draw(st.integers(0, 3)):
                break
            inner = inner[key]
        inner[key] = data.draw(JSON)
        content = json.dumps(whole).encode()
    file.write_bytes(content)
    return kind == "cut"


@pytest.mark.slow
@pytest.mark.sweep(but="^saved$|^bin$")
@pytest.mark.parametrize("format", [*FORMATS, *OURS])
def test_random_damage_gives_a_model_or_an_error_that_names_the_folder(intact, format):
    source = intact(format).parent

    @settings(max_examples=50)
    @given(st.data())
    def check(data):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(source, folder, dirs_exist_ok=True)
            fatal = damage(data, Path(folder) / data.draw(st.sampled_from(sorted(f.name for f in source.iterdir()))))
            try:
                jf.load(folder)
            except CheckpointError as error:
                assert folder in str(error)
            else:
                assert not fatal

    check()
