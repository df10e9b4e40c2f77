"""The number of threads: where it comes from, that all of them work, and that no result depends on it."""

import json
import os
import subprocess
import sys

import loky
import pytest

from jaxformers import threads
from jaxformers.cli import cli, main
from tests.decoding.expected import transformers_generate
from tests.kernels.cases import needs_native
from tests.tiny import assert_close, cosines, random_rows, torch_outputs


@pytest.fixture
def afresh(monkeypatch):
    for name in (threads.VARIABLE, "PJRT_NPROC", "RAYON_NUM_THREADS"):
        monkeypatch.setenv(name, "")
    threads.thread_count.cache_clear()
    yield
    threads.thread_count.cache_clear()


def test_a_quota_sizes_xlas_pool_and_a_whole_machine_leaves_it(afresh, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    for allowed, expected in ((64, ""), (3, "3")):
        monkeypatch.setattr(loky, "cpu_count", lambda allowed=allowed: allowed)
        threads.thread_count.cache_clear()
        threads.size_xlas_pool()
        assert (threads.thread_count(), os.environ["PJRT_NPROC"]) == (allowed, expected)


@pytest.mark.parametrize("given", ["0", "-1", "two", "1.5", "257"])
def test_a_bad_number_is_refused_by_name(afresh, monkeypatch, given):
    monkeypatch.setenv(threads.VARIABLE, given)
    with pytest.raises(ValueError, match="JAXFORMERS_THREADS must be a whole number"):
        threads.thread_count()


def test_every_command_that_runs_a_model_takes_the_flag(afresh):
    without = {name for name, command in cli.commands.items() if "threads" not in [p.name for p in command.params]}
    assert without == {"tokenize", "detokenize", "tune", "info"}
    assert main(["embed", "no-such-file", "--threads", "5"]) == 1 and threads.thread_count() == 5


# Prints the size of a batch, how many threads took a share of its product, and the model's results.
PROGRAM = """
import json, pathlib, sys
import jaxformers as jf
from jaxformers.batching.packing import tokens_per_batch
from jaxformers.kernels.linear import linear
import jax.numpy as jnp

def nanoseconds():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

x, weight = jnp.ones((tokens_per_batch(), 3072)), jnp.ones((768, 3072))
linear(x, weight).block_until_ready()
before = nanoseconds()
for _ in range(8):
    linear(x, weight).block_until_ready()
spent = [now - before.get(task, now) for task, now in nanoseconds().items()]
working = sum(one > sum(spent) / int(sys.argv[2]) / 10 for one in spent)  # A tenth of an even share.

rows = json.load(sys.stdin)
texts = [one.token_ids for one in jf.Generator(sys.argv[1]).generate(rows, max_new_tokens=4)]
vectors = [jf.Encoder(sys.argv[1], dtype=dtype).encode(rows, pooling="last").tolist() for dtype in ("float32", "int8")]
print(json.dumps([tokens_per_batch(), working, texts, *vectors]))
"""


@pytest.mark.slow
@pytest.mark.sweep(but="16")
@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's times for each thread")
@pytest.mark.parametrize(("count", "batch"), [(1, 512), (3, 1024), (16, 4096), (64, 8192)])
def test_every_thread_works_and_the_results_are_pytorchs(checkpoint, count, batch):
    original, folder = checkpoint("gpt2", n_positions=512, n_embd=256)
    rows, environment = random_rows(range(5, 400, 20)), os.environ | {threads.VARIABLE: str(count)}
    command = [sys.executable, "-c", PROGRAM, folder, str(count)]
    ran = subprocess.run(command, input=json.dumps(rows), env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    size, working, texts, exact, quantized = json.loads(ran.stdout)
    assert size == batch and count <= working <= count + 1  # A caller may be none of the pool's threads.
    for row, text, vector, rough in zip(rows, texts, exact, quantized, strict=True):
        assert text == transformers_generate(original, row, max_new_tokens=4)[0][0]
        expected = torch_outputs(original, [row], output_hidden_states=True)["hidden_states"][-1][0, -1]
        assert_close(vector, expected)
        assert cosines(rough, expected) > 0.99
