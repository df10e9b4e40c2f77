"""One engine, precision and model in a process of its own, and the driver's handle on it."""

import importlib
import os
import pickle
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.engines import ENGINES, THREADS

# Shorter calls than this would feel the caches that the previous engine emptied.
SHORT_CALL = 0.25


Loaded = tuple[float, dict[str, str], str, int]
"""Seconds to load, with imports and conversion left out; versions; the instruction set; the weights' bytes."""


class WorkerError(Exception):
    """An engine raised, or its process ended."""


class Worker:
    """Runs the methods of `Server` in another Python, which is suspended between requests.

    Thread pools spin for a while after their work. That helps an engine within its turn, so it stays
    switched on, and suspending the process keeps it from costing the next engine anything.
    """

    def __init__(self, python: str) -> None:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"], str(THREADS))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._process = subprocess.Popen(
            [python if os.sep not in python else Path(python).absolute(), "-m", "benchmarks.comparison.worker"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, **threads, "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "JAXFORMERS_CACHE": "off"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # If the driver is killed, the system hangs up a suspended group that it leaves behind.
            process_group=0,
        )

    def ask(self, request: str, *args: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        try:
            pickle.dump((request, args), self._process.stdin)
            self._process.stdin.flush()
            error, reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            error, reply = f"the process ended with status {self._process.wait()}", None
        self._process.send_signal(signal.SIGSTOP)
        if error:
            self._log.seek(0)
            print(self._log.read()[-3000:].decode(errors="replace"), file=sys.stderr)
            raise WorkerError(error)
        return reply

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # the group, in case a conversion is running
        with suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()


class Server:
    """The worker's side. All clocks are read here, so no time includes the pipe."""

    def __init__(self) -> None:
        self._calls: dict[str, tuple[str, dict[str, Any]]] = {}

    def import_from(self, checkout: Path) -> None:
        """Take jaxformers from another checkout. Only before `load`."""
        sys.path.insert(0, str(checkout))

    def load(self, engine: str, task: str, folder: Path, dtype: str) -> Loaded:
        module = importlib.import_module(f"benchmarks.engines.{ENGINES[engine].module}")
        runner = getattr(module, task)
        source = module.prepare(folder, dtype) if hasattr(module, "prepare") else folder
        start = perf_counter()
        self._runner = runner(source, folder, dtype)
        seconds = perf_counter() - start
        versions = {package: version(package) for package in ENGINES[engine].packages}
        files = [source] if source.is_file() else [*source.glob("*.safetensors"), *source.glob("*.bin")]
        size = sum(file.stat().st_size for file in files)
        return seconds, versions | getattr(module, "VERSIONS", {}), module.instructions(), size

    def first_call(self, name: str, method: str, inputs: dict[str, Any]) -> tuple[float, Any]:
        self._calls[name] = method, inputs
        return self._call(name)

    def turn(self, name: str) -> float:
        """Seconds a call: one long call, or the median of a few short ones after an untimed one."""
        seconds, _ = self._call(name)
        if seconds >= SHORT_CALL:
            return seconds
        times: list[float] = []
        while sum(times) < SHORT_CALL / 2:
            times.append(self._call(name)[0])
        return statistics.median(times)

    def peak_memory(self) -> int:
        """The most bytes resident so far."""
        status = Path("/proc/self/status")
        if status.exists():  # On Linux, getrusage starts from the parent's peak.
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _call(self, name: str) -> tuple[float, Any]:
        method, inputs = self._calls[name]
        start = perf_counter()
        answer = getattr(self._runner, method)(**inputs)
        return perf_counter() - start, answer


def serve() -> None:
    # Libraries print, so replies take a private copy of standard output.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server()
    while sys.stdin.buffer.peek():
        request, args = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(server, request)(*args)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}", None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
