"""Fine-tuning MiniLM on SST-2, here and in PyTorch: `python -m benchmarks.measures.training TRAIN.tsv DEV.tsv`.

Each line of the files is a sentence, a tab, and 0 or 1. Every engine has the same first weights, batches and
recipe, and a process to itself. A rate counts all the steps after the first few, with any compiling that falls
among them; the whole time also counts those few.
"""

import argparse
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import converted

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, RATE, LORA_RATE, LORA_RANK = 32, 1e-4, 2e-3, 8
WARM_STEPS, QUICK_STEPS = 8, 48  # fit reports its steps eight at a time.


def read(path: Path) -> dict[str, list]:
    lines = [line.rsplit("\t", 1) for line in path.read_text("utf-8").splitlines()]
    return {"text": [text for text, _ in lines], "label": [int(label) for _, label in lines]}


def write_start(path: Path) -> None:
    import jax

    import jaxformers as jf

    model = jf.load(MODEL, head="sequence-classification", key=jax.random.key(0))
    jf.export(model, path, tokenizer=jf.load_tokenizer(MODEL))


def speed(start: float, ends: list[float], examples: int) -> dict[str, float]:
    timed = examples - WARM_STEPS * BATCH
    return {"examples/s": timed / (ends[-1] - ends[WARM_STEPS - 1]), "whole time, s": ends[-1] - start}


def ours(folder: Path, train: dict, dev: dict | None, *, lora: bool = False) -> dict[str, float]:
    import jax

    import jaxformers as jf

    model, tokenizer, ends = jf.load(folder), jf.load_tokenizer(folder), []
    if lora:
        model = jf.training.add_lora(model, rank=LORA_RANK, key=jax.random.key(1))
    start = time.perf_counter()
    model = jf.training.fit(
        model,
        train,
        tokenizer=tokenizer,
        batch_size=BATCH,
        learning_rate=LORA_RATE if lora else RATE,
        progress=False,
        on_step=lambda step, loss: ends.append(time.perf_counter()),
    ).model
    figures = speed(start, ends, len(train["text"]))
    if dev:
        figures["accuracy, %"] = 100 * jf.training.evaluate(model, dev, tokenizer=tokenizer)["accuracy"]
    if dev and lora:
        batch = tokenizer(dev["text"][:256])
        outputs = (jax.tree.leaves(one(**batch)) for one in (model, jf.training.merge_lora(model)))
        figures["merging moves"] = max(float(np.abs(a - b).max()) for a, b in zip(*outputs, strict=True))
    return figures


def pytorch(folder: Path, train: dict, dev: dict | None, *, parts: int = 1) -> dict[str, float]:
    """Fused AdamW and SDPA, padded to each batch's longest row. `parts` cuts a batch by length, to pad less."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="sdpa").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def logits(rows: list[list[int]]) -> Any:
        return model(**tokenizer.pad({"input_ids": rows}, return_tensors="pt")).logits

    start, ends = time.perf_counter(), []
    rows, labels = tokenizer(train["text"])["input_ids"], torch.tensor(train["label"])
    order = np.random.default_rng([0, 0]).permutation(len(rows))  # That of fit's first epoch.
    steps = -(-len(rows) // BATCH)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0.0), (2, 0.01))
    ]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for step in range(steps):
        members = sorted(order[step * BATCH : (step + 1) * BATCH], key=lambda member: len(rows[member]))
        for part in np.array_split(members, min(parts, len(members))):
            loss = torch.nn.functional.cross_entropy(logits([rows[i] for i in part]), labels[part], reduction="sum")
            (loss / len(members)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    figures = speed(start, ends, len(rows))
    if dev:
        model.eval()
        rows = tokenizer(dev["text"])["input_ids"]
        with torch.inference_mode():
            chosen = torch.cat([logits(rows[i : i + BATCH]).argmax(-1) for i in range(0, len(rows), BATCH)])
        figures["accuracy, %"] = 100 * float(np.mean(chosen.numpy() == dev["label"]))
    return figures


ENGINES = {
    "jaxformers": ours,
    "jaxformers-lora": functools.partial(ours, lora=True),
    "pytorch": pytorch,
    "pytorch-by-length": functools.partial(pytorch, parts=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--quick", action="store_true", help=f"speed alone, over {QUICK_STEPS} steps")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: all if quick, else the first three")
    options = parser.parse_args()
    train, dev = read(options.train), None if options.quick else read(options.dev)
    if options.quick:
        train = {name: column[: QUICK_STEPS * BATCH] for name, column in train.items()}
    folder = converted("minilm-classifier", write_start)
    for name in options.engines or list(ENGINES)[: None if options.quick else 3]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(ENGINES[name], folder, train, dev).result()
        print(f"{name:18}", "   ".join(f"{key}: {value:.4g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
