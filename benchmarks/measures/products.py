"""Each instruction set's products as a share of its ceiling, at BERT-base's sizes.

The time includes rounding the inputs, reading the weights from memory, and XLA's calls.
"""

import json
import platform
import statistics
import time
from pathlib import Path

import jax

from benchmarks.comparison import ceilings
from benchmarks.measures.kernels import LAYERS, matrix, normal, stack
from jaxformers.kernels.cpu import library
from jaxformers.kernels.linear import linear

ROWS, ROUNDS = (16, 128, 512), 9
SETS = json.loads(Path(library.__file__).with_name("instruction_sets.json").read_text())


def two_products(x: jax.Array, up: jax.Array, down: jax.Array, **back_end: str) -> jax.Array:
    return linear(linear(x, up, **back_end), down, **back_end)


def operations_a_second(rows: int, weights: list[tuple]) -> float:
    x, times = normal(rows, 768), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        stack(two_products, "native", x, weights).block_until_ready()
        times.append(time.perf_counter() - start)
    return len(weights) * 4 * rows * 768 * 3072 / statistics.median(times[1:])


def main() -> None:
    print(f"| Instructions | Type | Ceiling, GOP/s | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    print("|---" * (3 + len(ROWS)) + "|")
    for name, flags in SETS[platform.machine().replace("arm64", "aarch64")].items():
        if not library.select(name):
            continue
        # No loop measures AMX's own ceiling, so its share is of VNNI's.
        rates = ceilings.measure(*flags, *["-mavxvnni"] * (name == "avx_vnni"))
        for dtype in ("float32", "int8"):
            weights = [(matrix(3072, 768, dtype), matrix(768, 3072, dtype)) for _ in range(LAYERS)]
            shares = " | ".join(f"{operations_a_second(rows, weights) / rates[dtype]:.0%}" for rows in ROWS)
            print(f"| {name} | {dtype} | {rates[dtype] / 1e9:.0f} | {shares} |", flush=True)
    library.select()


if __name__ == "__main__":
    main()
