"""Starting our server and its peers, each in a process of its own."""

import contextlib
import http.client
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.cache import cached
from benchmarks.corpus import checkpoint
from benchmarks.engines import LLAMA, THREADS

LLAMA_SERVER = LLAMA / "native/bin/llama-server"


class Server(NamedTuple):
    port: int
    process: subprocess.Popen
    start_seconds: float


@contextlib.contextmanager
def _started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = time.perf_counter()
    with subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)]) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended with status {process.returncode}")
                time.sleep(0.05)
            yield Server(port, process, time.perf_counter() - start)
        finally:
            process.terminate()


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def ours(models: list[str], dtype: str, *more: object) -> contextlib.AbstractContextManager[Server]:
    flags = ["--dtype", dtype, "--truncate", *(f"--model={model}" for model in models)]  # The peers cut long texts too.
    return _started(sys.executable, "-m", "jaxformers", "serve", *flags, *more)


def sentence_transformers(model: str, workers: int) -> contextlib.AbstractContextManager[Server]:
    return _started(sys.executable, "-m", "benchmarks.serving.peer", model, "--workers", workers)


def llama(model: str, dtype: str, slots: int) -> contextlib.AbstractContextManager[Server]:
    kind = {"float32": "f32", "int8": "q8_0"}[dtype]

    def convert(path: Path) -> None:
        script = LLAMA / "source/convert_hf_to_gguf.py"
        command = [sys.executable, script, checkpoint(model), "--outtype", kind, "--outfile", path]
        subprocess.run(command, check=True, capture_output=True)

    file = cached(f"llama-server/{Path(model).name}-{kind}.gguf", convert)
    sizes = ["--parallel", slots, "--ctx-size", 512 * slots, "--threads", THREADS]
    return _started(LLAMA_SERVER, "--model", file, *sizes, "--offline", "--log-disable")
