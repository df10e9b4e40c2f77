"""`jaxformers serve`, from its flags to SIGTERM."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.serving.catalog import runner_kind
from tests.serving.servers import KEY, PATIENCE, client_of, metric, wait_until
from tests.tiny import WINDOW, assert_close


def test_the_checkpoint_decides_the_runner(folders, checkpoint):
    assert [runner_kind(str(one)) for one in folders.values()] == [
        jf.Embedder,
        jf.Generator,
        jf.Reranker,
        jf.Classifier,
    ]
    assert runner_kind(str(checkpoint("t5").folder)) is jf.Generator


def test_what_cannot_be_served_gives_one_line(folders, checkpoint, capsys, monkeypatch):
    def error_of(*flags, model=folders["embedder"]):
        capsys.readouterr()
        assert main(["serve", "--model", str(model), "--port", "0", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "'masked-lm' head" in error_of(model=checkpoint("bert").folder)
    assert "no sentence-transformers recipe" in error_of(model=checkpoint("bert", None).folder)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in error_of("--port", str(taken.getsockname()[1]))
    assert "must be NAME=MODEL" in error_of("--alias", "gpt-4o=other")
    assert "a site such as" in error_of("--allow-origin", "example.com")
    assert "no port" in error_of("--allow-host", "example.com:80")
    assert "is empty" in error_of("--api-key", "")
    monkeypatch.setenv("JAXFORMERS_API_KEY", "")
    assert "is empty" in error_of()
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in error_of()


def test_help_imports_neither_jax_nor_the_extra():
    code = "import sys; from jaxformers.cli import main; main(['serve', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--api-key" in printed and not {"jax", "numpy", "starlette", "pydantic", "uvicorn"} & set(printed)


@pytest.mark.slow
def test_it_serves_until_sigterm_and_finishes_what_is_running(folders, runners):
    command = [sys.executable, "-m", "jaxformers", "serve", "--model", str(folders["embedder"]), "--port", "0"]
    command += [
        "--truncate",
        f"--alias=ada={folders['embedder']}",
        "--allow-host=Box",
        "--allow-origin=https://a.test:443/",
    ]
    with contextlib.ExitStack() as stack:
        environment = os.environ | {"JAXFORMERS_API_KEY": KEY}
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment))
        stack.callback(process.kill)
        url = next(line for line in process.stderr if line.startswith("Serving on ")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        http = stack.enter_context(client_of(url))
        assert http.get("/v1/models", headers={"authorization": ""}).status_code == 401
        assert http.get(f"/v1/models/{folders['embedder']}").json()["id"] == str(folders["embedder"])
        named = {"host": "box:8000", "origin": "https://a.test"}
        assert http.post("/embed", json={"inputs": "secret " * WINDOW, "model": "ada"}, headers=named).is_success
        assert http.post("/embed", json={"inputs": ["secret", 1]}).status_code == 400

        def refuses_connections():
            try:
                http.get("/health")
            except httpx.TransportError:
                return True

        def body_across_sigterm():
            yield b'{"input": '
            wait_until(lambda: metric(http, "jaxformers_requests_running") == 1)
            process.send_signal(signal.SIGTERM)
            wait_until(refuses_connections)
            yield b'"the cat"}'

        (answer,) = http.post("/v1/embeddings", content=body_across_sigterm()).json()["data"]
        assert_close(answer["embedding"], runners["embedder"].embed("the cat", normalize=True), 1e-5)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read() == ""
