"""The example for several hosts, as two processes on the loopback address."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from tests.tiny import assert_close

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "tests" / "fixtures" / "saved-v1" / "float32"
TEXTS = ["the cat", "a", "b c", "the", "z 1"]
pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS) + "\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, ROOT / "examples" / "several_hosts.py", tmp_path / "corpus.txt", tmp_path / "out.npy"]
    command += ["--model", MODEL, "--coordinator", address, "--hosts", "2", "--index"]
    processes = [subprocess.Popen([*command, index], stdout=subprocess.PIPE, text=True) for index in "01"]
    yield processes
    for process in processes:
        process.kill()
        process.communicate()


def test_two_hosts_give_the_vectors_of_one(hosts, tmp_path):
    assert [process.wait(180) for process in hosts] == [0, 0]
    assert_close(np.load(tmp_path / "out.npy"), jf.Embedder(MODEL).embed(TEXTS), 1e-5)


@pytest.mark.sweep
def test_killing_one_host_gives_the_other_an_error(hosts, tmp_path):
    assert any("joined" in line for line in hosts[1].stdout)
    hosts[1].kill()
    assert hosts[0].wait(120) != 0 and not (tmp_path / "out.npy").exists()
