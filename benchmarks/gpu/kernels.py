"""Each Pallas kernel against XLA and cuDNN, at the sizes of BERT-base and GPT-2."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.timing import milliseconds, table
from jaxformers import kernels
from jaxformers.kernels.attention import attention
from jaxformers.kernels.gpu import cards, cudnn
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.norm import layer_norm

# A kernel must win by more than noise before it becomes the default.
LEAST_GAIN = 1.05


class Case(NamedTuple):
    kernel: str
    size: str
    run: Callable[..., jax.Array]
    operands: tuple[Any, ...]
    tolerance: float
    cudnn: Callable[..., jax.Array] | None = None


def cases(tiny: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    vocab, width, length, heads = (200, 32, 16, 1) if tiny else (50257, 768, 512, 12)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    for rows in (1,) if tiny else (1, 32):
        scores, ids, size = normal(rows, vocab), rng.integers(0, vocab, (rows, length // 2)), f"{rows} x {vocab}"
        yield Case("strided_fill", size, kernels.strided_fill, (scores, -1.0, vocab, rows), 0)
        yield Case("indexed_fill", size, kernels.indexed_fill, (scores, -1.0, ids), 0)
        yield Case("logsumexp", size, kernels.logsumexp, (scores,), 1e-5)
        yield Case("penalize_previous_tokens", size, kernels.penalize_previous_tokens, (scores, ids, 1.2), 1e-5)
    for rows in (2,) if tiny else (1, 16 * length):
        operands = (normal(rows, width), normal(width), normal(width), normal(rows, width))
        yield Case("layer_norm", f"{rows} x {width}", functools.partial(layer_norm, epsilon=1e-5), operands, 1e-5)

    batch = 1 if tiny else 16
    place = np.tile(np.arange(length, dtype=np.int32), (batch, 1))
    one_row, eight_rows = np.zeros_like(place), place * 8 // length
    masks = {
        "full": Mask(one_row, place, one_row, place, one_row=True),
        "causal": Mask(one_row, place, one_row, place, causal=True, one_row=True),
        "packed": Mask(eight_rows, place, eight_rows, place),
    }
    run = functools.partial(attention, scale=0.125)
    # The error is that of the rounded weights: a part in 2**8 of values that stay below 6.
    qkv = normal(3, batch, length, heads, 64).astype(jnp.bfloat16)
    for name, mask in masks.items():
        operands, rival = (*qkv, mask), cudnn.kernel_for("bfloat16", 64, mask, 0.125)
        yield Case("attention", f"{batch} x {length}, {name}, bfloat16", run, operands, 6 / 2**8, rival)


@functools.partial(jax.jit, static_argnums=(0, 1))
def repeated(run: Callable[..., jax.Array], times: int, operands: tuple[jax.Array, ...]) -> jax.Array:
    """Many calls in one program, since starting a program takes longer than most of these kernels."""
    result = run(*operands)
    for _ in range(times - 1):
        # Each call is made to depend on the last one's result, or XLA would keep only one.
        operands, result = jax.lax.optimization_barrier((operands, result))
        first = operands[0]
        corner = (0,) * first.ndim
        operands = (first.at[corner].add(0 * result.ravel()[0].astype(first.dtype)), *operands[1:])
        result = run(*operands)
    return result


def check(tiny: bool) -> tuple[str, bool]:
    """A section of the report, and whether every kernel was right."""
    times, rounds = (2, 1) if tiny else (12, 20)
    rows, winners, passed = [], dict.fromkeys(cards.KERNELS, True), True
    for case in cases(tiny):
        runs = {name: functools.partial(case.run, implementation=name) for name in ("xla", "pallas")}
        runs |= {"cudnn": case.cudnn} if case.cudnn else {}
        operands = jax.device_put(case.operands)
        calls = {name: functools.partial(repeated, run, times, operands) for name, run in runs.items()}
        error = float(np.abs(np.asarray(calls["pallas"]()) - np.asarray(calls["xla"]())).max())
        taken = milliseconds(
            {name: lambda call=call: call().block_until_ready() for name, call in calls.items()}, rounds
        )
        gain = min(time for name, time in taken.items() if name != "pallas") / taken["pallas"]
        right = error <= case.tolerance
        passed &= right
        winners[case.kernel] &= right and gain >= LEAST_GAIN
        each = [1000 * taken[name] / times if name in taken else "" for name in ("xla", "cudnn", "pallas")]
        rows.append([case.kernel, case.size, *each, gain, error, "yes" if right else "NO"])
    header = ["Kernel", "Size", "XLA, µs", "cuDNN, µs", "Pallas, µs", "Gain", "Largest error", "Right"]
    faster = tuple(name for name, wins in winners.items() if wins)
    return f"{table(header, rows)}\n\nRight and faster at every size: `{faster}`", passed
