"""Each native kernel against its XLA reference, at BERT-base's sizes: `python -m benchmarks.measures.kernels`.

This is what justifies a kernel, and what sets the row counts in jaxformers/kernels/linear.py.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformers.kernels.attention import attention
from jaxformers.kernels.linear import linear
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.matrices.int8 import to_int8
from jaxformers.kernels.norm import layer_norm

LAYERS = 12  # Enough that weights come from memory, as they do in a model, rather than from a cache.
ROUNDS = 9


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def matrix(outputs: int, inputs: int, dtype: str) -> Any:
    weight = normal(outputs, inputs) / inputs**0.5
    return to_int8(weight, jnp.zeros(inputs), jnp.ones(inputs)) if dtype == "int8" else weight.astype(dtype)


def feed_forward(x: jax.Array, up: Any, down: Any, **back_end: Any) -> jax.Array:
    return linear(linear(x, up, activation="gelu", **back_end), down, **back_end)


def cases() -> Iterator[tuple[str, Callable[..., jax.Array], jax.Array, list[tuple]]]:
    """(name, one layer, its input, each layer's other operands)"""
    for dtype in ("float32", "bfloat16", "float16", "int8"):
        weights = [(matrix(3072, 768, dtype), matrix(768, 3072, dtype)) for _ in range(LAYERS)]
        for rows in (1, 16, 64, 128, 512):
            yield f"feed-forward, {dtype}, {rows} rows", feed_forward, normal(rows, 768), weights
    place = jnp.arange(512, dtype=jnp.int32)[None]
    masks = {
        "512 tokens": Mask(0 * place, place, 0 * place, place),
        "8 packed rows of 64": Mask(place // 64, place % 64, place // 64, place % 64),
        "a step at token 96 of 128": Mask(
            0 * place[:, :1], place[:, 95:96], 0 * place[:, :128], place[:, :128], causal=True, cached=True
        ),
    }
    for name, mask in masks.items():
        operands = [(*normal(2, *mask.key_rows.shape, 12, 64), mask) for _ in range(LAYERS)]
        query = normal(*mask.query_rows.shape, 12, 64)
        yield f"attention, {name}", functools.partial(attention, scale=0.125), query, operands
    for rows in (1, 512):
        operands = [(normal(768), normal(768), normal(rows, 768))] * LAYERS
        yield (
            f"residual and norm, {rows} rows",
            functools.partial(layer_norm, epsilon=1e-12),
            normal(rows, 768),
            operands,
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def stack(layer: Callable[..., jax.Array], implementation: str, x: jax.Array, operands: list[tuple]) -> jax.Array:
    for own in operands:
        x = layer(x, *own, implementation=implementation)
    return x


def main() -> None:
    print("| Twelve layers of | XLA, ms | Native, ms | Ratio |\n|---|---|---|---|")
    for name, layer, x, operands in cases():
        times: dict[str, list[float]] = {"xla": [], "native": []}
        for _ in range(ROUNDS):
            for implementation, taken in times.items():
                start = time.perf_counter()
                stack(layer, implementation, x, operands).block_until_ready()
                taken.append(time.perf_counter() - start)
        xla, native = (1000 * statistics.median(taken[1:]) for taken in times.values())
        print(f"| {name} | {xla:.3g} | {native:.3g} | {xla / native:.1f} |", flush=True)


if __name__ == "__main__":
    main()
