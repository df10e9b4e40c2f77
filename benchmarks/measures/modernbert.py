"""ModernBERT-base from 16 to 8,192 tokens: `python -m benchmarks.measures.modernbert CORPUS`. Linux only.

For each length: the error against PyTorch, what the call adds to peak memory, and the time of one local and one
global layer.
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np

from benchmarks.comparison.workloads import MODERNBERT, sentences
from benchmarks.corpus import Corpus, checkpoint, tokenizer
from benchmarks.measures.long_rows import megabytes

LENGTHS = (16, 129, 1000, 8192)
MASKED = slice(5, None, 11)


def in_pytorch(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden states, and the best word for each mask."""
    import torch
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(checkpoint(MODERNBERT))
    with torch.no_grad():
        states = model.model(torch.tensor(ids[None])).last_hidden_state[0]
        return states.numpy(), model.decoder(model.head(states[MASKED])).argmax(-1).numpy()


def in_jaxformers(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The same, and the megabytes that the first call adds with its compiling."""
    import jax.numpy as jnp

    import jaxformers as jf
    from jaxformers.models.forward import word_logits

    encoder = jf.Encoder(checkpoint(MODERNBERT))
    model = jf.load(checkpoint(MODERNBERT))
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = megabytes("VmRSS")
    states = encoder.encode(ids, pooling=None)
    added = megabytes("VmHWM") - before
    return states, np.asarray(word_logits(model, jnp.asarray(states[MASKED])).argmax(-1)), added


def layer_milliseconds(ids: np.ndarray, kind: str) -> float:
    import jax

    import jaxformers as jf

    config = {"num_hidden_layers": 2, "layer_types": [kind] * 2}
    encoder = jf.Encoder(jf.load(checkpoint(MODERNBERT), head=None, config=config, key=jax.random.key(0)))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        encoder.encode(ids)
        times.append(time.perf_counter() - start)
    return 1000 * min(times) / 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.modernbert", description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = Corpus(parser.parse_args().corpus)
    print("| Tokens | Error over scale | Same predictions | Added, MB | A local layer, ms | A global layer, ms |")
    print("|---" * 6 + "|")
    for length in LENGTHS:
        ids = np.array(sentences([length], model=MODERNBERT)(corpus)["rows"][0])
        ids[MASKED] = tokenizer(MODERNBERT).mask_token_id
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
            expected, their_words = processes.apply(in_pytorch, (ids,))
            states, words, added = processes.apply(in_jaxformers, (ids,))
        error = np.abs(states - expected).max() / np.abs(expected).max()
        local, full = (layer_milliseconds(ids, kind) for kind in ("sliding_attention", "full_attention"))
        same = f"{(words == their_words).sum()} of {len(words)}"
        print(f"| {length} | {error:.1e} | {same} | {added:.0f} | {local:.1f} | {full:.1f} |", flush=True)


if __name__ == "__main__":
    main()
