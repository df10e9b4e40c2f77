"""Decoding at real sizes, with random weights, in int8: `python -m benchmarks.measures.families`.

Gemma 3 270M and Qwen3.5 0.8B against llama.cpp's Q8_0, and a mixture of experts against a dense model of its active
size. It needs the peers of `make bench`, 12 GB of disk and 8 GB of memory.
"""

import argparse
import json
import shutil
import statistics
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import converted
from benchmarks.comparison.worker import Worker
from benchmarks.comparison.workloads import SMOLLM2
from benchmarks.corpus import checkpoint
from benchmarks.engines import OURS

PROMPT, NEW = list(range(100, 132)), 64
_SHARED = {"head_dim": 256, "tie_word_embeddings": True, "eos_token_id": 2}
_QWEN3 = _SHARED | {"hidden_size": 1024, "num_hidden_layers": 12, "vocab_size": 49152, "head_dim": 128}
_QWEN3 |= {"num_attention_heads": 8, "num_key_value_heads": 4}
CONFIGS: dict[str, dict[str, Any]] = {
    "gemma-3-270m": _SHARED
    | {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 640, "intermediate_size": 2048}
    | {"num_hidden_layers": 18, "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
    "qwen3.5-0.8b": _SHARED
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
    | {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "4-of-32-experts": _QWEN3
    | {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
    "dense": _QWEN3 | {"model_type": "qwen3", "intermediate_size": 4 * 768},
}
PAIRS = [
    ("gemma-3-270m", ("llama.cpp", "gemma-3-270m")),
    ("qwen3.5-0.8b", ("llama.cpp", "qwen3.5-0.8b")),
    ("4-of-32-experts", (OURS, "dense")),
]


def write_random(config: dict[str, Any], folder: Path) -> None:
    """With PyTorch's logits for the prompt, and SmolLM2's tokenizer, which int8's calibration needs."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).eval()
    model.save_pretrained(folder, max_shard_size="50GB")
    with torch.no_grad():
        np.save(folder / "logits.npy", model(torch.tensor([PROMPT])).logits[0].numpy())
    shutil.copy(checkpoint(SMOLLM2) / "tokenizer_config.json", folder)
    # llama.cpp's converter would cut Gemma's table to the tokenizer's size.
    spec = json.loads((checkpoint(SMOLLM2) / "tokenizer.json").read_text("utf-8"))
    spec["model"]["vocab"] |= {f"filler{id}": id for id in range(len(spec["model"]["vocab"]), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def load(worker: Worker, engine: str, name: str) -> float:
    """Returns the mean cosine of its logits with PyTorch's in float32."""
    folder = converted(f"random/{name}", write_random, CONFIGS[name])
    worker.ask("load", engine, "Generator", folder, "int8")
    for count in (1, 1 + NEW):
        worker.ask("first_call", str(count), "generate", {"prompts": [PROMPT], "new": count})
    found, wanted = worker.ask("first_call", "", "logits", {"row": PROMPT})[1].squeeze(), np.load(folder / "logits.npy")
    return float(np.mean((found * wanted).sum(-1) / np.linalg.norm(found, axis=-1) / np.linalg.norm(wanted, axis=-1)))


def row(name: str, other: tuple[str, str], peers: str, rounds: int) -> str:
    with ExitStack() as stack:
        contenders = [(OURS, name), other]
        pythons = [sys.executable if engine == OURS else peers for engine, _ in contenders]
        workers = [stack.enter_context(closing(Worker(python))) for python in pythons]
        cosines = [load(worker, *contender) for worker, contender in zip(workers, contenders, strict=True)]
        prefills, rates = [[], []], [[], []]
        for _ in range(rounds):
            for seat, worker in enumerate(workers):
                prefills[seat].append(1000 * (first := worker.ask("turn", "1")))
                rates[seat].append(NEW / (worker.ask("turn", str(1 + NEW)) - first))
    ratios = np.divide(*rates)
    cells = [name, other[other[0] == OURS], ", ".join(f"{statistics.median(one):.1f}" for one in rates)]
    cells.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    cells.append(", ".join(f"{statistics.median(one):.0f}" for one in prefills))
    return f"| {' | '.join(cells)} | {cosines[0]:.4f}, {cosines[1]:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measures.families", description=__doc__)
    parser.add_argument("--peers", default=".venv-bench/bin/python", help="The Python that has the peers.")
    parser.add_argument("--only", nargs="+", choices=[name for name, _ in PAIRS])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| Model | Against | Tokens/s | Ratio (range) | First token, ms | Cosine |", "|---" * 6 + "|", sep="\n")
    for name, other in PAIRS:
        if name in (arguments.only or [name]):
            print(row(name, other, arguments.peers, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
