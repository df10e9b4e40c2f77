"""Check the kernels and models on the card, time them, and write a report. Nothing is downloaded."""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import time
import traceback
from importlib import metadata
from pathlib import Path

# The suite and PyTorch need room on the card too, and JAX reads this when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks.gpu import kernels, models, simulation, speed
from jaxformers.kernels.gpu import cards

ROOT = Path(__file__).parents[2]
SUITE = [f"tests/kernels/test_{name}.py" for name in ("primitives", "fused", "card_products")]


def run_suite(tiny: bool) -> tuple[str, bool]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *SUITE, *(["-k", "published"] if tiny else [])]
    # A kernel that waits on a barrier for ever would otherwise leave no report.
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    lines = (ran.stdout + ran.stderr if ran.returncode else ran.stdout).splitlines()
    return "\n".join(["```", *lines[-80 if ran.returncode else -1 :], "```"]), ran.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try this command's own code on a CPU, at tiny sizes")
    parser.add_argument("--models", nargs="+", choices=models.SIZES, default=list(models.SIZES), help="default: all")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check.md", help="where the report goes")
    arguments = parser.parse_args()
    tiny, start = arguments.tiny, time.monotonic()
    if not tiny and (reason := cards.why_no_pallas()):
        parser.error(f"The Pallas kernels cannot run: {reason}. Install the cuda extra, or pass --tiny.")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)

    pairs = functools.cache(lambda: {name: models.build(name, tiny) for name in arguments.models})
    stages = {
        "Kernel suite": lambda: run_suite(tiny),
        "Model parity": lambda: models.parity(pairs(), tiny),
        "Kernel speed": lambda: kernels.check(tiny),
        "Model speed": lambda: speed.check(pairs(), tiny),
    }
    packages = ("jax", "flax", *(("torch", "transformers") if models.HAS_PYTORCH else ()))
    report, failed = [], []

    def write(text: str) -> None:
        print(text, end="\n\n", flush=True)
        report.append(text)
        arguments.output.write_text("\n\n".join(report) + "\n", "utf-8")

    with contextlib.ExitStack() as stack:
        if tiny:
            stack.enter_context(simulation.pretend_card())
            stack.enter_context(simulation.interpreter())
        write(f"# {cards.card().kind}\n\n" + ", ".join(f"{name} {metadata.version(name)}" for name in packages))
        if tiny:
            write("Run on a CPU, with Pallas interpreted and XLA in place of cuDNN. The times mean nothing.")
        for title, stage in stages.items():
            try:
                text, passed = stage()
            except Exception:  # Time on a card is scarce, so the later stages still run.
                text, passed = f"```\n{traceback.format_exc()}```", False
            failed += [] if passed else [title]
            write(f"## {title}\n\n{text}")
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Passed"
    write(f"{verdict}, in {time.monotonic() - start:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
