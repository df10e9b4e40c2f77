"""CTRL at its full size, with random weights: `python -m benchmarks.measures.ctrl TOKENIZER_FOLDER CORPUS`.

Measures generation in bfloat16 and int8, then tokenizing and running a batch of sentences against
transformers. Needs PyTorch, 7 GB of disk and 16 GB of memory.
"""

import argparse
import json
import multiprocessing
import re
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxformers as jf

RUNS = 10


def write_random(folder: Path, tokenizer: Path) -> None:
    import transformers

    transformers.CTRLLMHeadModel(transformers.CTRLConfig()).save_pretrained(folder)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(tokenizer / name, folder / name)


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def generation(folder: Path, dtype: str) -> None:
    start = time.perf_counter()
    generator = jf.Generator(folder, dtype=dtype)
    loading = time.perf_counter() - start
    prompt = generator.tokenizer.encode("Links " + "a short prompt " * 16)[:32]
    first, *later = (timed(lambda: generator.generate(prompt, max_new_tokens=32)) for _ in range(3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"| {dtype} | {loading:.0f} | {first:.1f} | {32 / min(later):.1f} | {peak:.1f} |", flush=True)


def end_to_end(folder: Path, sentences: list[str]) -> None:
    import torch
    import transformers

    tokenizer = transformers.CTRLTokenizer.from_pretrained(folder, pad_token="<unk>")
    model = transformers.CTRLModel.from_pretrained(folder)
    encoder = jf.Encoder(folder)

    @torch.inference_mode()
    def theirs() -> np.ndarray:
        batch = tokenizer(sentences, max_length=128, truncation=True, padding=True, return_tensors="pt")
        hidden = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).last_hidden_state
        return hidden[batch["attention_mask"] == 1].numpy()

    def ours() -> np.ndarray:
        batch = encoder.tokenizer(sentences, max_length=128)
        rows = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        return np.concatenate(encoder.encode(rows, pooling=None))

    np.testing.assert_allclose(hidden := ours(), theirs(), rtol=0, atol=1e-3)
    times = zip(*((timed(ours), timed(theirs)) for _ in range(RUNS)), strict=True)
    figures = {
        name: f"{statistics.mean(taken):.2f} ± {statistics.stdev(taken):.2f} s"
        for name, taken in zip(("jaxformers", "transformers"), times, strict=True)
    }
    print(f"\n{len(sentences)} sentences, {len(hidden)} tokens, float32: {json.dumps(figures, ensure_ascii=False)}")


def in_own_process(function: Callable[..., None], *arguments: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="A folder with CTRL's vocab.json and merges.txt.")
    parser.add_argument("corpus", type=Path, help="English prose, which gives the sentences.")
    parser.add_argument("--model", type=Path, help="A full-size checkpoint to use instead of writing one.")
    arguments = parser.parse_args()
    text = " ".join(arguments.corpus.read_text("utf-8")[:100_000].split())
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model or Path(scratch)
        if not arguments.model:
            in_own_process(write_random, folder, arguments.tokenizer)
        print("| Type | Load, s | First call, s | Tokens/s | Peak memory, GB |\n|---|---|---|---|---|", flush=True)
        for dtype in ("bfloat16", "int8"):
            in_own_process(generation, folder, dtype)
        in_own_process(end_to_end, folder, re.split(r"(?<=[.?!]) ", text)[100:108])


if __name__ == "__main__":
    main()
