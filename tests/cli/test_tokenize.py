import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from jaxformers.cli.tokenize import detokenize, tokenize
from jaxformers.text import corpus
from tests.text.samples import tiny_bert, tiny_ctrl, tiny_gpt2, write_files

END = 259


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_gpt2(Path("gpt2"))
    tiny_bert(Path("bert"))
    tiny_ctrl(Path("ctrl"))
    write_files(Path("docs"), a_txt="ab ab\n", b_jsonl='{"text": "x"}\n{"text": "y"}\n', c_png="picture")


def run(command, line, **options):
    return CliRunner().invoke(command, line.split(), catch_exceptions=False, **options)


def test_a_folder_becomes_documents_with_the_end_token_between():
    result = run(tokenize, "docs --model gpt2 --output out.bin")
    assert np.memmap("out.bin", "<u2", "r").tolist() == [256, 257, 10, END, 120, END, 121]
    assert "skipped 1" in result.stderr
    assert "7 tokens" in result.stderr
    assert "tokens a second" in result.stderr.splitlines()[-1]


def test_each_item_of_a_json_array_is_a_document():
    Path("in.json").write_text('["x", "", "y"]')
    result = run(tokenize, "in.json --model gpt2 --output out.bin --skip-empty")
    assert np.fromfile("out.bin", "<u2").tolist() == [120, END, 121]
    assert "left out 1 empty item: item 2." in result.stderr


def test_contexts():
    result = run(tokenize, "docs --model gpt2 --output out.npy --context 3")
    assert np.load("out.npy").tolist() == [[256, 257, 10], [END, 120, END]]
    assert "last 1 tokens are dropped" in result.stderr


@pytest.mark.parametrize("output", ["out.bin", "out.npy"])
def test_detokenize_restores_the_bytes(output, monkeypatch):
    content = "ab é🤔\r\n\r\n  end ".encode()
    Path("in.txt.gz").write_bytes(gzip.compress(content))
    run(tokenize, f"in.txt.gz --model gpt2 --output {output}")
    monkeypatch.setattr(corpus, "_BLOCK_IDS", 2)
    assert run(detokenize, f"{output} --model gpt2").stdout_bytes == content


@pytest.mark.parametrize(
    ("model", "separator", "ids", "text"),
    [("bert", "[SEP]", [12, 3, 13], "a [SEP] b"), ("ctrl", r"\n", [0, 6, 2], "a \n b")],
)
def test_a_separator_for_a_model_without_an_end_token(model, separator, ids, text):
    line = f"- --format csv --model {model} --output out.bin"
    with pytest.raises(ValueError, match="--separator"):
        run(tokenize, line, input="text\na\nb\n")
    run(tokenize, f"{line} --separator {separator}", input="text\na\nb\n")
    assert np.fromfile("out.bin", "<u2").tolist() == ids
    run(detokenize, f"out.bin --model {model} --output back.txt")
    assert Path("back.txt").read_text() == text


def test_a_large_vocabulary_takes_four_bytes():
    write_files(Path("large"), vocab_txt="\n".join(["[UNK]", *map(str, range(1, 70_000))]))
    run(tokenize, "- --model large --output out.bin", input="69999 1")
    assert np.fromfile("out.bin", "<u4").tolist() == [69_999, 1]


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        (tokenize, "docs bad.txt --model gpt2 --output out.bin", "bad.txt is not UTF-8 text: line 2 "),
        (tokenize, "absent.txt --model gpt2 --output out.bin", "no file or folder absent.txt"),
        (tokenize, "docs --model gpt2 --output out.bin --context 99", "7 tokens, too few"),
        (tokenize, "docs --model gpt2 --output out.bin --separator xyz", "not one token"),
        (tokenize, "docs --model gpt2 --output out.jsonl", r"\.bin or \.npy"),
        (tokenize, "out.bin --model gpt2 --output out.bin", "also an input"),
        (tokenize, "docs/a.txt --model gpt2 --output out.bin --column body", "--format"),
        (detokenize, "out.bin --model gpt2", "not a whole number of uint16"),
        (detokenize, "other.bin --model gpt2 --output out.bin", "id 260.* 0 to 259"),
        (detokenize, "floats.npy --model gpt2", "integer ids"),
    ],
)
def test_a_refusal_leaves_the_earlier_output(command, line, message):
    Path("out.bin").write_text("earlier")
    Path("bad.txt").write_bytes(b"un\ncaf\xe9 noir")
    np.array([1, 260], "<u2").tofile("other.bin")
    np.save("floats.npy", np.ones(3))
    with pytest.raises(ValueError, match=message):
        run(command, line)
    assert Path("out.bin").read_text() == "earlier"


def test_jax_is_never_imported():
    script = """
import sys
from jaxformers.cli.tokenize import detokenize, tokenize
tokenize("docs --model gpt2 --output out.bin".split(), standalone_mode=False)
detokenize("out.bin --model gpt2".split(), standalone_mode=False)
sys.exit("jax" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
