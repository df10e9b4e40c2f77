"""Seeded operands for the kernels that have a native form, each with its XLA reference's result."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxformers.kernels.attention import attention
from jaxformers.kernels.linear import linear
from jaxformers.kernels.matrices.int8 import to_int8
from jaxformers.kernels.norm import layer_norm

ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh")


class Case(NamedTuple):
    kernel: Any
    operands: tuple
    options: dict

    def run(self, implementation):
        return np.asarray(self.kernel(*self.operands, **self.options, implementation=implementation))


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def int8_case(rng, rows, inputs, outputs, activation, extreme=False):
    # Small integers and powers of two keep the rotation exact, so that no last bit can flip a rounding.
    x = rng.integers(-500, 500, (rows, inputs)).astype(np.float32) / 64
    center = rng.integers(-8, 8, inputs).astype(np.float32)
    gain = 2.0 ** rng.integers(-2, 3, inputs).astype(np.float32)
    matrix = to_int8(normal(rng, outputs, inputs) / inputs**0.5, center, gain)
    if extreme:
        # One spike rotates to 127 in every place, and meets weights at either end of their range.
        x = np.tile(center, (rows, 1))
        x[1:, ::128] += np.where(np.arange(1, rows) % 2, 2.0**30, -(2.0**30))[:, None]
        values = np.zeros(matrix.values.shape, np.uint8)
        values[:, :, :, ::2] = 255
        matrix = type(matrix)(values, matrix.scales, matrix.center, matrix.gain, matrix.offset)
    return Case(linear, (x, matrix, normal(rng, outputs) if rows % 2 else None), {"activation": activation})


def float_case(rng, rows, inputs, outputs, activation, dtype):
    x = normal(rng, rows, inputs).astype(jnp.dtype(dtype)).astype(np.float32) * 4
    weight = (normal(rng, outputs, inputs) / np.float32(inputs**0.5)).astype(jnp.dtype(dtype))
    return Case(linear, (x, weight, normal(rng, outputs) if rows % 2 else None), {"activation": activation})


def attention_case(rng, queries, keys, heads, depth):
    q, k, v = (normal(rng, 3, length, heads, depth) for length in (queries, keys, keys))
    visible = rng.random((3, queries, keys)) < 0.7
    visible[0] = np.arange(keys) // 40 == np.arange(queries)[:, None] // 40
    visible[1, 0], visible[2, queries // 2 :] = False, False
    return Case(attention, (q, k, v, visible), {"scale": depth**-0.5})


def joined_case(rng, lengths, depth, causal, cached):
    """Packed rows with padding at the end, read from the product that made all of query, key and value."""
    rows = np.concatenate([np.repeat(np.arange(len(lengths)), lengths), [-1] * 3])
    visible = (rows[:, None] == rows) & (rows >= 0)
    qkv = normal(rng, 2, len(rows), 3, 3, depth)
    key, value = (normal(rng, 2, len(rows), 3, depth) if cached else qkv for _ in "kv")
    visible = np.stack([np.tril(visible) if causal else visible, visible[::-1, ::-1]])
    return Case(attention, (qkv, key, value, visible), {"scale": depth**-0.5})


def norm_case(rng, rows, width):
    residual = normal(rng, rows, width) if rows % 2 else None
    return Case(
        layer_norm, (normal(rng, rows, width), normal(rng, width), normal(rng, width), residual), {"epsilon": 1e-5}
    )


@functools.cache
def all_cases():
    """{name: (case, expected)}"""
    rng = np.random.default_rng(0)
    sizes = [(1, 1, 1), (1, 768, 130), (2, 127, 63), (7, 129, 65), (129, 3100, 70), (33, 385, 129), (50, 17, 1)]
    sizes += [tuple(rng.integers(1, (40, 400, 200)).tolist()) for _ in range(4)]
    cases = {"int8-extreme": int8_case(rng, 5, 256, 64, "identity", extreme=True)}
    for index, size in enumerate(sizes):
        activation, dtype = ACTIVATIONS[index % 4], ("float32", "bfloat16", "float16")[index % 3]
        cases[f"int8-{size}"] = int8_case(rng, *size, activation)
        cases[f"{dtype}-{size}"] = float_case(rng, *size, activation, dtype)
    for size in [(1, 1, 1, 1), (1, 129, 12, 64), (2, 50, 3, 7), (9, 31, 2, 80), (127, 127, 3, 20), (129, 129, 4, 32)]:
        cases[f"attention-{size}"] = attention_case(rng, *size)
    for index, lengths in enumerate([(2, 1), (3,), (43, 5, 1, 7, 16, 17, 33, 2), (65, 32, 9, 9, 48)]):
        cases[f"joined-{lengths}"] = joined_case(rng, lengths, 32 - index, causal=index > 2, cached=index % 2)
    for size in [(1, 1), (2, 127), (129, 769)]:
        cases[f"norm-{size}"] = norm_case(rng, *size)
    return {name: (case, case.run("xla")) for name, case in cases.items()}


def assert_matches(actual, expected, name):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6 * max(scale, 1), err_msg=name, equal_nan=False)
