import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from jaxformers.errors import InputError
from jaxformers.records.outputs import open_writer

RECORDS = [{"text": "é\n,", "vector": np.float32([1, 0.5])}, {"text": "=1+1", "vector": np.float32([-2, 0])}]


def write(path, records=RECORDS, **options):
    with open_writer(path, array="vector", **options) as writer:
        for record in records:
            writer.write(record)
    return path


def test_npy(tmp_path):
    array = np.load(write(tmp_path / "out.npy"))
    assert (array.tolist(), array.dtype) == ([[1, 0.5], [-2, 0]], np.float32)
    assert np.load(write(tmp_path / "out.npy", [], width=7)).shape == (0, 7)


@pytest.mark.parametrize("rows", [1, 10, 1234])
def test_npy_is_what_numpy_saves(rows, tmp_path):
    vectors = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    np.save(tmp_path / "expected.npy", vectors)
    written = write(tmp_path / "out.npy", [{"vector": vector} for vector in vectors])
    assert written.read_bytes() == (tmp_path / "expected.npy").read_bytes()


def test_json_lines_in_a_file_and_on_standard_output(tmp_path, capsysbinary):
    expected = '{"text": "é\\n,", "vector": [1.0, 0.5]}\n{"text": "=1+1", "vector": [-2.0, 0.0]}\n'.encode()
    assert write(tmp_path / "out.jsonl").read_bytes() == expected
    write(None)
    assert capsysbinary.readouterr().out == expected


def test_json_has_no_nan(tmp_path):
    path = write(tmp_path / "out.jsonl", [{"score": np.float32("nan"), "all": [1.0, float("-inf")]}])
    assert json.loads(path.read_text()) == {"score": None, "all": [1.0, None]}


def test_in_a_csv_a_formula_stays_text_and_a_number_a_number(tmp_path):
    with write(tmp_path / "out.csv").open(newline="", encoding="utf-8") as stream:
        rows = list(csv.reader(stream))
    assert rows == [["text", "vector_0", "vector_1"], ["é\n,", "1.0", "0.5"], ["'=1+1", "-2.0", "0.0"]]


@pytest.mark.parametrize("name", ["out.npy", "out.xlsx", "out"])
def test_other_names_are_refused_at_once(name, tmp_path):
    with pytest.raises(InputError, match=r"End its name in \.jsonl or \.csv"), open_writer(tmp_path / name):
        pytest.fail("the work began")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize("name", ["out.npy", "out.jsonl", "out.csv"])
@pytest.mark.parametrize(
    ("mishap", "sign"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", "OSError"),  # As a full disk does.
    ],
    ids=["failed", "killed", "disk-full"],
)
def test_an_earlier_output_survives(name, mishap, sign, tmp_path):
    script = f"""
import os, resource, sys, numpy
from jaxformers.records.outputs import open_writer
with open_writer(sys.argv[1], array="vector") as writer:
    for _ in range(2):
        writer.write({{"vector": numpy.ones(5000)}})
        {mishap}
"""
    (tmp_path / name).write_text("earlier")
    run = subprocess.run([sys.executable, "-c", script, tmp_path / name], capture_output=True, text=True)
    assert sign in run.stderr if sign else run.returncode == -9
    assert (tmp_path / name).read_text() == "earlier"
    if sign:
        assert [file.name for file in tmp_path.iterdir()] == [name]
