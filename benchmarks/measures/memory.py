"""Peak memory of loading, encoding and embedding many lines: `python -m benchmarks.measures.memory`. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.corpus import Corpus

LOADING = """
import resource, jax, jaxformers as jf
load, peak = jf.load, lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
jax.numpy.zeros(1).block_until_ready()
before = peak()
weights = sum(leaf.nbytes for leaf in jax.tree.leaves(load("google-bert/bert-base-uncased")))
print(f"Loading BERT-base adds {(peak() - before) / weights:.2f} times its weights to peak memory.", flush=True)
"""
LOADING_INT8 = """
import sys, time, jaxformers as jf
load, name = jf.load, "google-bert/bert-base-uncased"
start = time.perf_counter()
model = load(name, dtype="int8")
print(f"The {sys.argv[2]} int8 load of BERT-base takes {time.perf_counter() - start:.1f} s.", flush=True)
jf.save(model, sys.argv[1], overwrite=True)
"""
ENCODING = """
import resource, sys, numpy as np, jaxformers as jf
jf.Encoder(sys.argv[1]).encode(np.random.default_rng(0).integers(1000, 30000, (8, 128)).tolist(), pooling=None)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"Loading a saved int8 BERT-base and encoding 8x128 peaks at {peak / 1e6:.0f} MB.", flush=True)
"""


def embed(lines: int, folder: Path) -> None:
    words = np.random.default_rng(0).choice(
        np.array(sorted({word for word in Corpus().text.split() if word.isalpha()})), (lines, 6)
    )
    (folder / "in.txt").write_text("".join(" ".join(line) + "\n" for line in words), "utf-8")
    command = [
        sys.executable,
        "-m",
        "jaxformers",
        "embed",
        folder / "in.txt",
        "--dtype",
        "int8",
        "-o",
        folder / "out.npy",
    ]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status or len(np.load(folder / "out.npy", mmap_mode="r")) != lines:
        raise SystemExit("embed failed")
    seconds = time.perf_counter() - start
    print(f"Embedding {lines} short lines in int8: {seconds:.0f} s, peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB.")


def main() -> None:
    subprocess.run([sys.executable, "-c", LOADING], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXFORMERS_CACHE"] = f"{scratch}/cache"
        for script, which in ((LOADING_INT8, "first"), (LOADING_INT8, "second"), (ENCODING, "")):
            subprocess.run([sys.executable, "-c", script, f"{scratch}/saved", which], check=True)
        for lines in (1, 3_000, 30_000, 90_000):  # The first run calibrates.
            embed(lines, Path(scratch))


if __name__ == "__main__":
    main()
