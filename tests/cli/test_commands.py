"""`embed`, `generate`, `score` and `info`, on the saved fixtures, and how any command ends."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers.cli import main
from tests.tiny import assert_close

SAVED = Path(__file__).parents[1] / "fixtures" / "saved-v1"
EMBEDDER, DECODER = SAVED / "float32", SAVED / "int8"
COMMAND = [sys.executable, "-m", "jaxformers"]


@pytest.fixture
def run(capfd):
    def run(*arguments):
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


def test_embed_writes_row_i_for_line_i(run, tmp_path):
    expected = json.loads((SAVED / "pytorch.json").read_text())
    (tmp_path / "in.txt").write_bytes(f"\ufeffa\r\n\r\n{expected['text']}\r\n".encode())
    status, out, err = run("embed", tmp_path / "in.txt", "--model", EMBEDDER, "-o", tmp_path / "out.npy")
    assert (status, out) == (0, "") and "--skip-empty" in err and "1 text was cut" in err
    assert_close(np.load(tmp_path / "out.npy")[2], expected["float32"])
    records = [json.loads(line) for line in run("embed", tmp_path / "in.txt", "--model", EMBEDDER)[1].splitlines()]
    assert [record["text"] for record in records] == ["a", "", expected["text"]]


def test_generate_prints_text_or_writes_records(run, tmp_path):
    generator = jf.Generator(DECODER)
    text = generator.generate("the", max_new_tokens=5, suppress_tokens=[1, 2]).text
    assert run("generate", "the", "--model", DECODER, "--max-new-tokens", 5, "--suppress-tokens", "1,2") == (
        0,
        f"the{text}\n",
        "Note: The text was cut at the length limit, which is --max-new-tokens within the model's window.\n",
    )
    prompts = [f"a{number}" for number in range(160)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    out = run(
        "generate", "--file", tmp_path / "in.txt", "--model", DECODER, "--do-sample", "--seed", 3, "--max-new-tokens", 1
    )[1]
    expected = generator.generate(prompts, do_sample=True, seed=3, max_new_tokens=1)
    assert [json.loads(line)["token_ids"] for line in out.split("\n")[:-1]] == [one.token_ids for one in expected]


def test_score_takes_texts_of_any_length(run, tmp_path):
    texts = ["one two", "x", "y" * 100]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    perplexity = jf.Generator(DECODER).perplexity
    lines = run("score", tmp_path / "in.txt", "--model", DECODER)[1].splitlines()
    short, one_token, long = (json.loads(line)["perplexity"] for line in lines)
    assert one_token is None and [short, long] == pytest.approx(list(map(perplexity, texts[::2])), rel=0.01)
    whole = json.loads(run("score", tmp_path / "in.txt", "--model", DECODER, "--whole")[1])
    assert whole["perplexity"] == pytest.approx(perplexity("\n".join(texts)))


def test_info_names_versions_devices_and_kernels(run):
    status, out, _ = run("info")
    assert status == 0 and all(word in out for word in (jf.__version__, "cpu", "kernels:"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "absent.txt"], "no file absent.txt"),
        (["embed", __file__, "--model", "./absent"], "no folder ./absent"),
        (["embed", __file__, "--model", DECODER], "Generator"),
        (["embed", __file__, "--output", __file__], "also the input"),
        (["embed", __file__, "--dtype", "int3"], "int3"),
        (["generate"], "either a prompt or --file"),
        (["generate", "a", "--model", DECODER, "--top-p", "0.5"], "do_sample"),
        (["generate", "a", "--eos-token-id", "x"], "'x'"),
    ],
)
def test_bad_input_gives_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert status != 0 and out == "" and err.count("\n") == 1 and message in err


@pytest.mark.slow
def test_an_unreachable_hub_is_one_line(tmp_path):
    with socket.socket() as closed:  # Bound by this test, and never listening.
        closed.bind(("127.0.0.1", 0))
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        ran = subprocess.run([*COMMAND, "generate", "a"], env=os.environ | settings, capture_output=True, text=True)
    assert ran.returncode == 1 and ran.stderr.count("\n") == 1 and "could not be fetched" in ran.stderr


@pytest.mark.hub
def test_a_cached_model_loads_without_the_network(monkeypatch):
    from tests.resources import MINILM, on_hub

    expected = jf.Embedder(on_hub(MINILM)).embed("a cat")
    for name in ("connect", "send", "sendall"):
        monkeypatch.setattr(socket.socket, name, lambda *arguments: pytest.fail("the network was used"))
    assert np.array_equal(jf.Embedder(MINILM).embed("a cat"), expected)


def test_help_imports_neither_jax_nor_numpy():
    code = "import sys; from jaxformers.cli import main; main(['--help']); sys.exit('numpy' in sys.modules)"
    assert "embed" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def in_foreground():
    """A shell's background job ignores Ctrl-C, and the commands that it starts would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
@pytest.mark.sweep(but="generate.*interrupt|score-closed")
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.usefixtures("in_foreground")
@pytest.mark.parametrize(
    ("command", "ending"),
    [
        ("generate --max-new-tokens 2 --file", "interrupt"),
        ("score", "closed pipe"),
        ("generate --max-new-tokens 2 --file", "closed pipe"),
        ("score", "interrupt"),
    ],
)
def test_ctrl_c_or_a_closed_pipe_ends_a_command_quietly(command, ending, tmp_path):
    (tmp_path / "in.txt").write_text("the cat\n" * 300_000)
    arguments = [*COMMAND, *command.split(), tmp_path / "in.txt", "--model", DECODER]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"the cat" in process.stdout.readline()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
            errors = process.communicate()[1]
        else:
            process.stdout.close()
            errors = process.stderr.read()
    assert errors.strip() == b"" and process.returncode == (130 if ending == "interrupt" else 1)
