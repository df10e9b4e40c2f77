"""Each native kernel against its XLA reference, at BERT-base's sizes: `python -m benchmarks.measures.kernels`.

This is what justifies a kernel, and what sets the row counts in jaxformers/kernels/linear.py.
"""

import functools
import itertools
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
from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages
from jaxformers.kernels.sampling import Settings, sample

LAYERS = 12  # Enough that weights come from memory, as they do in a model, rather than from a cache.
ROUNDS = 9


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def matrix(outputs: int, inputs: int, dtype: str) -> Any:
    weight = normal(outputs, inputs) / inputs**0.5
    return to_int8(weight, jnp.zeros(inputs), jnp.ones(inputs)) if dtype == "int8" else weight.astype(dtype)


def feed_forward(x: jax.Array, up: Any, down: Any, **back_end: Any) -> jax.Array:
    return linear(linear(x, up, activation="gelu", **back_end), down, **back_end)


def attend_in_pages(x: jax.Array, pages: Pages, where: PageMap, **back_end: Any) -> tuple[jax.Array, Pages]:
    for layer in range(LAYERS):
        x, pages = paged_attention(pages, jnp.int32(layer), x, x, x, where, scale=0.125, **back_end)
    return x, pages


def choose(x: jax.Array, logits: jax.Array, settings: jax.Array, **back_end: Any) -> jax.Array:
    return x + sample(logits, None, jnp.full((len(logits), 4, 512), -1.0), settings, **back_end)[1].sum()


def paged_cases() -> Iterator[tuple[str, Callable[[str], object]]]:
    """(name, a call on some back end). The pages are donated, as in generation."""
    run = jax.jit(attend_in_pages, donate_argnames="pages", static_argnames="implementation")
    for name, count in (("a step at token 1,024", 1), ("the last 512 tokens of 1,024", 512)):
        shape, indices = (1024 // PAGE_TOKENS, LAYERS, PAGE_TOKENS, 12, 2, 64), jnp.arange(1024 - count, 1024)[None]
        where, x = PageMap(jnp.arange(shape[0]), 0 * indices, indices), normal(1, count, 12, 64)
        held = {"pages": Pages(jnp.ones(shape, jnp.int16), jnp.ones(shape[:-1]))}

        def call(implementation: str, x: jax.Array = x, where: PageMap = where, held: dict = held) -> object:
            heads, held["pages"] = run(x, held["pages"], where, implementation=implementation)
            return heads

        yield f"paged attention in 16 bits, {name}", call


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

    for name, own in (("greedy", Settings(1)), ("top-p", Settings(1, draws=1, uniform=0.5, top_p=0.9))):
        operands = [(normal(8, 50257) * (layer + 1), jnp.asarray(np.float32([own] * 8))) for layer in range(LAYERS)]
        yield f"sampling, {name}, 8 rows", choose, normal(1), operands


@functools.partial(jax.jit, static_argnums=(0, 1))
def stack(layer: Callable[..., jax.Array], implementation: str, x: jax.Array, operands: list[tuple]) -> jax.Array:
    for own in operands:
        x = layer(x, *own, implementation=implementation)
    return x


def main() -> None:
    print("| Twelve layers of | XLA, ms | Native, ms | Ratio |\n|---|---|---|---|")
    stacks = ((name, functools.partial(stack, layer, x=x, operands=operands)) for name, layer, x, operands in cases())
    for name, call in itertools.chain(stacks, paged_cases()):
        times: dict[str, list[float]] = {"xla": [], "native": []}
        for _ in range(ROUNDS):
            for implementation, taken in times.items():
                start = time.perf_counter()
                jax.block_until_ready(call(implementation))
                taken.append(time.perf_counter() - start)
        xla, native = (1000 * statistics.median(taken[1:]) for taken in times.values())
        print(f"| {name} | {xla:.3g} | {native:.3g} | {xla / native:.1f} |", flush=True)


if __name__ == "__main__":
    main()
