import subprocess
import sys
from pathlib import Path

import pytest

from jaxformers.kernels.gpu import cards


def gpu_check(*flags):
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.sweep(but="bert")
@pytest.mark.parametrize("models", [["bert"], ["gpt2", "llama", "t5"]], ids=" ".join)
@pytest.mark.skipif(cards.card() is not None, reason="needs a machine with no card")
def test_without_a_card_only_the_tiny_run_is_allowed(tmp_path, models):
    report = tmp_path / "report.md"
    refused = gpu_check("--output", report)
    assert refused.returncode == 2 and "Hopper" in refused.stderr and not report.exists()

    ran = gpu_check("--tiny", "--models", *models, "--output", report)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    text = report.read_text("utf-8")
    assert all(f"| {name} |" in text for name in (*cards.KERNELS, *models))
    assert "The times mean nothing" in text and "failed" not in text
