"""What XLA and ptxas make of the real programs for an H100. Each test compiles in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
TOOLCHAIN = ROOT / ".venv-cuda"
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{TOOLCHAIN}"}
SCRIPT = """
import json, jax
from benchmarks.gpu.compiled import programs, target
from benchmarks.gpu.simulation import pretend_card
target.use_toolchain()
{change}
with pretend_card(target.H100):
    for layers in {depths}:
        compiled, traffic, least = programs.compile_program(programs.Work(*{work}), {kernels!r}, layers)
        spills = {{use.name: use.spilled for use in sorted(compiled.pallas, key=lambda use: use.spilled)}}
        print(json.dumps(dict(traffic._asdict(), least=least, spills=spills)))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TOOLCHAIN.exists(), reason="the compiler for cards is absent: make .venv-cuda/installed"),
]


def compiled(*work, kernels="pallas", depths=(2,), change=""):
    script = SCRIPT.format(work=work, kernels=kernels, depths=depths, change=change)
    ran = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return [SimpleNamespace(**json.loads(line)) for line in ran.stdout.splitlines()]


@pytest.mark.sweep(but="32-int4|1-int8")
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 32])
def test_a_decoding_step_reads_its_weights_and_cache_once(rows, dtype):
    (found,) = compiled("llama3-8b", "decoding", rows, dtype)
    assert (found.rewritten, found.loops) == (0, 0) and found.least <= found.moved <= 1.2 * found.least
    assert "paged_attention" in found.spills and not any(found.spills.values())


@pytest.mark.sweep(but="qwen|bert")
@pytest.mark.parametrize(
    ("model", "kind", "most"),
    [("qwen3-0.6b", "decoding", 12), ("t5-base", "decoding", 12), ("bert-base", "encoding", 10)],
)
def test_a_bfloat16_layer_takes_few_kernels(model, kind, most):
    shallow, deep = compiled(model, kind, 1, "bfloat16", depths=(3, 4))
    assert 4 < deep.kernels - shallow.kernels <= most and not deep.rewritten
    assert "product" in shallow.spills and not any(shallow.spills.values())


def test_the_loop_of_several_steps_copies_neither_weights_nor_the_pool():
    (found,) = compiled("llama3-8b", "looping", 8, "int8", depths=(1,))
    # A beam's last page is copied, and sampling passes over the logits several times.
    assert found.rewritten < 10**6 and found.moved < 1.5 * found.least


def test_the_report_sees_a_widened_matrix_and_a_copied_cache():
    (widened,) = compiled("gpt2", "decoding", 32, "int8", kernels="xla", depths=(1,))
    assert widened.rewritten >= 2 * (12 * 768**2 + 768 * 50257)
    undonated = "programs.step.jitted = jax.jit(programs.step.__wrapped__, static_argnames='spelled_out')"
    (copied,) = compiled("gpt2", "decoding", 1, "bfloat16", kernels="xla", depths=(1,), change=undonated)
    assert copied.rewritten > 10**8


def test_xla_alone_reads_a_quantized_matrix_once_for_one_row():
    (found,) = compiled("llama3-8b", "decoding", 1, "int4", kernels="xla", depths=(1,))
    assert found.rewritten < 10**6 and found.moved <= 1.2 * found.least


@pytest.mark.sweep
def test_the_command_prints_a_row_for_each_program_and_kernel():
    flags = "--models gpt2 --dtypes bfloat16 --kernels pallas --layers 4"
    ran = subprocess.run(["make", "gpu-compile", f"ARGS={flags}"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "| gpt2, decoding 32 | bfloat16 | pallas | 8.0 | 0 |" in ran.stdout and "| paged_attention |" in ran.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("given", ["qwen3-0.6b int8 pallas", "t5-base bfloat16 xla"])
def test_every_program_of_a_warm_up_compiles(given):
    command = [sys.executable, "-m", "benchmarks.gpu.compiled.every_program", *given.split()]
    ran = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode == 0 and "programs compile. Spills: none" in ran.stdout, ran.stderr
