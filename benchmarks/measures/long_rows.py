"""One row of 8,192 tokens through a random BERT of width 256: `python -m benchmarks.measures.long_rows`. Linux only.

For each CPU back end, in a process of its own: the error against PyTorch, and what the call adds to peak memory.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np

LENGTH = 8192
IDS = np.random.default_rng(0).integers(1000, size=LENGTH)


def write_checkpoint(folder: Path) -> np.ndarray:
    """Returns PyTorch's hidden states."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    # With the usual, smaller weights, attention would be nearly uniform and could hide a fault.
    config = transformers.BertConfig(vocab_size=1000, max_position_embeddings=LENGTH, initializer_range=0.1, **sizes)
    model = transformers.BertModel(config).eval()
    model.save_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor(IDS[None])).last_hidden_state[0].numpy()


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def encode(folder: Path, implementation: str) -> tuple[np.ndarray, float, float]:
    """The hidden states, the megabytes that the first call adds with its compiling, and the seconds of a second."""
    import jaxformers as jf

    encoder = jf.Encoder(jf.load(folder, implementation=implementation))
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = megabytes("VmRSS")
    states = encoder.encode(IDS, pooling=None)
    added, start = megabytes("VmHWM") - before, time.perf_counter()
    encoder.encode(IDS, pooling=None)
    return states, added, time.perf_counter() - start


def main() -> None:
    processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as scratch, processes:
        expected = processes.apply(write_checkpoint, (Path(scratch),))
        print("| Back end | Largest error | Added, MB | Seconds |\n|---|---|---|---|")
        for implementation in ("native", "xla"):
            states, added, seconds = processes.apply(encode, (Path(scratch), implementation))
            print(f"| {implementation} | {np.abs(states - expected).max():.1e} | {added:.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
