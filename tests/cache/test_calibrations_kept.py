"""A checkpoint is calibrated once."""

import errno
import os
import shutil
from pathlib import Path

import chex
import jax
import pytest

import jaxformers as jf
from jaxformers.cache import fingerprints
from jaxformers.checkpoints.reading import calibrated
from jaxformers.quantization import quantize
from tests.cache.damage import flip, replace_folder_by_file, truncate

EMBEDDER = Path(__file__).parents[1] / "fixtures" / "saved-v1" / "float32"

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(EMBEDDER, tmp_path / "model")


@pytest.fixture
def calibrates(cache, source, monkeypatch):
    """Whether loading now calibrates. Either way, the weights must be those that `jf.quantize` gives."""
    calls, real = [], quantize.Calibration
    monkeypatch.setattr(quantize, "Calibration", lambda *arguments: calls.append(1) or real(*arguments))

    def calibrates(folder=source, dtype="int8", load=jf.load, **options):
        expected = jf.quantize(jf.load(folder, **options), tokenizer=jf.load_tokenizer(folder), dtype=dtype)
        calls.clear()
        found = load(folder, dtype=dtype, **options)
        chex.assert_trees_all_equal(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
        return bool(calls)

    return calibrates


def test_a_model_is_calibrated_once_and_again_if_its_entry_is_damaged(cache, source, calibrates):
    assert calibrates()
    (source / "vectors.npy").touch()
    assert not calibrates(load=lambda *arguments, **options: jf.Embedder(*arguments, **options).model)
    for damage in (flip, truncate, Path.unlink, replace_folder_by_file):
        damage(*cache.folder.glob("int8-*/matrices.safetensors"))
        assert [calibrates(), calibrates()] == [True, False]


@pytest.mark.sweep
def test_each_type_and_head_has_its_own_entry(calibrates, checkpoint):
    folder = checkpoint("gpt2").folder
    kinds = [{}, {"head": None}, {"dtype": "int4"}]
    assert [calibrates(folder, **kind) for kind in kinds * 2] == [True] * 3 + [False] * 3


def test_content_decides_and_not_place_size_or_date(source, calibrates, tmp_path):
    calibrates()
    assert not calibrates(shutil.copytree(source, tmp_path / "elsewhere"))
    status = (source / "weights.safetensors").stat()
    flip(source / "weights.safetensors")
    os.utime(source / "weights.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert calibrates()


def test_a_tokenizer_that_reads_the_text_otherwise_calibrates_again(source, calibrates):
    calibrates()
    vocabulary = source / "tokenizer.json"
    swapped = vocabulary.read_text().replace('"##e"', "@@").replace('"##a"', '"##e"').replace("@@", '"##a"')
    assert swapped != vocabulary.read_text()
    vocabulary.write_text(swapped)
    assert calibrates()


def test_another_jaxformers_calibrates_again(calibrates, monkeypatch):
    calibrates()
    monkeypatch.setattr(fingerprints, "package", lambda: "another")
    assert calibrates()


@pytest.mark.parametrize("file", ["__init__.py", "quantization/calibration.txt"])
def test_the_version_and_calibration_text_are_part_of_the_fingerprint(file, tmp_path, monkeypatch):
    path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    shutil.copy(Path(jf.__file__).parent / file, path)
    monkeypatch.setattr(jf, "__file__", str(tmp_path / "__init__.py"))
    before = fingerprints.package.__wrapped__()
    flip(path)
    assert fingerprints.package.__wrapped__() != before


def test_an_entry_evicted_while_it_is_opened_is_a_miss(calibrates, monkeypatch):
    calibrates()
    read = calibrated.read_weights
    monkeypatch.setattr(
        calibrated, "read_weights", lambda files, name, maps: shutil.rmtree(files.name) or read(files, name, maps=maps)
    )
    assert calibrates()


def test_a_model_outlives_its_entry(cache, source, calibrates):
    calibrates()
    embedder = jf.Embedder(source, dtype="int8")
    before = embedder.embed("the cat")
    shutil.rmtree(cache.folder)
    chex.assert_trees_all_equal(embedder.embed("the cat"), before)


def test_a_full_disk_leaves_nothing_behind(cache, calibrates, monkeypatch):
    def write_half(path, matrices):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(calibrated, "write_weights", write_half)
    assert calibrates() and list(cache.folder.glob("*int8*")) == []
