"""The least time a workload could take, counted from the model's config and the inputs.

Only products on real tokens count, all at the workload's precision, and only the reading of their weights:
no padding, softmax, GELU, layer norm, tokenizing, or reading of keys and values.
"""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.comparison.workloads import Workload
from benchmarks.corpus import checkpoint, tokenizer

WEIGHT_BYTES = {"float32": 4, "int8": 1}
MULTIPLIED_AS = {"int4": "int8"}


@dataclass(frozen=True)
class Pass:
    """One trip through the weights, which has to end before the next can start."""

    operations: int
    weights: int


def passes(workload: Workload, inputs: dict[str, Any]) -> list[Pass]:
    """Empty for a workload that is not counted."""
    folder = checkpoint(workload.model)
    config = json.loads((folder / "config.json").read_text())
    if workload.method == "encode":
        return [_encoding(config, [len(row) for row in inputs["rows"]])]
    if workload.method == "embed":
        batch = tokenizer(workload.model)(inputs["texts"], truncation=True)
        return [_encoding(config, batch["attention_mask"].sum(-1).tolist())]
    if workload.method == "generate":
        return _generating(config, **inputs)
    return []


def floor(
    passes: list[Pass], dtype: str, ceilings: dict[str, float], file_bytes: int | None
) -> tuple[float, str] | None:
    """Seconds at the machine's ceilings, and the ceiling that accounts for most of them.

    An int4 model is partly int8, so a pass through it is taken to read its whole file.
    """
    rate = ceilings.get(MULTIPLIED_AS.get(dtype, dtype))
    if not passes or not rate or not file_bytes:
        return None
    seconds = {"compute": 0.0, "memory": 0.0}
    for one in passes:
        read = one.weights * WEIGHT_BYTES[dtype] if dtype in WEIGHT_BYTES else file_bytes
        compute, memory = one.operations / rate, read / ceilings["memory"]
        seconds["compute" if compute > memory else "memory"] += max(compute, memory)
    return sum(seconds.values()), max(seconds, key=seconds.__getitem__)


def _encoding(config: dict[str, Any], lengths: list[int]) -> Pass:
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    products, reaches = 2, [max(lengths)] * layers
    if config["model_type"] == "modernbert":
        products, every = 3, config["global_attn_every_n_layers"]
        reaches = [config["local_attention"] + 1 if layer % every else max(lengths) for layer in range(layers)]
    weights = layers * width * (4 * width + products * config["intermediate_size"])
    pairs = sum(n * min(n, reach) for n in lengths for reach in reaches)
    return Pass(2 * weights * sum(lengths) + 4 * width * pairs, weights)


def _generating(config: dict[str, Any], prompts: list[list[int]], new: int, beams: int = 1) -> list[Pass]:
    if config["model_type"] == "gpt2":
        layers, width = config["n_layer"], config["n_embd"]
        blocks = 12 * layers * width * width
    else:
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
        blocks = layers * width * (2 * width + 2 * keys + 3 * config["intermediate_size"])
    head = config["vocab_size"] * width

    def token(position: int) -> int:
        return 2 * blocks + 4 * layers * width * (position + 1)

    # Beams share their prompt, and only its last token needs logits.
    first = sum(2 * head + sum(map(token, range(len(prompt)))) for prompt in prompts)
    later = [beams * sum(2 * head + token(len(prompt) + step) for prompt in prompts) for step in range(new - 1)]
    return [Pass(operations, blocks + head) for operations in (first, *later)]
