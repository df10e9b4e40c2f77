"""How far each quantized language model's next-token distribution is from PyTorch's in float32, and its size."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks.comparison.worker import Worker
from benchmarks.comparison.workloads import GPT2, SMOLLM2, windows
from benchmarks.corpus import Corpus, checkpoint
from benchmarks.engines import OURS, REFERENCE

CONTENDERS = {
    "jaxformers int8": (OURS, "int8"),
    "llama.cpp Q8_0": ("llama.cpp", "int8"),
    "jaxformers int4": (OURS, "int4"),
    "llama.cpp Q4_K_M": ("llama.cpp", "Q4_K_M"),
    "llama.cpp Q4_0": ("llama.cpp", "int4"),
}


def predictions(python: str, engine: str, dtype: str, model: str, rows: list[list[int]]) -> tuple[np.ndarray, int]:
    """Log-probabilities after each token, and the bytes of the weights' file."""
    with closing(Worker(sys.executable if engine == OURS else python)) as worker:
        *_, size = worker.ask("load", engine, "Generator", checkpoint(model), dtype)
        logits = (worker.ask("first_call", "", "logits", {"row": row})[1] for row in rows)
        return np.concatenate([log_softmax(one, -1) for one in logits]), size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.divergence", description=__doc__)
    parser.add_argument("--peers", default=".venv-bench/bin/python", metavar="PYTHON")
    parser.add_argument("--corpus", type=Path, metavar="FILE", help="plain text (default: Python's language reference)")
    parser.add_argument("--tokens", type=int, default=8192, help="read in windows of 512 (default: 8192)")
    arguments = parser.parse_args()

    print("| Model | Engine | MB | Mean KL divergence | The same best token |", "|---" * 5 + "|", sep="\n")
    for model in (GPT2, SMOLLM2):
        rows = windows(Corpus(arguments.corpus), model, arguments.tokens)["rows"]
        exact, _ = predictions(arguments.peers, REFERENCE, "float32", model, rows)
        for label, (engine, dtype) in CONTENDERS.items():
            found, size = predictions(arguments.peers, engine, dtype, model, rows)
            divergence = np.mean([np.exp(p) @ (p - q) for p, q in zip(exact, found, strict=True)])
            same = np.mean(exact.argmax(-1) == found.argmax(-1))
            print(f"| {Path(model).name} | {label} | {size / 1e6:.1f} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
