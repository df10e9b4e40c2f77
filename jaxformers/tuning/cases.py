"""The work that each kernel is tried on: usual sizes, which are also timed, and awkward ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxformers import kernels
from jaxformers.kernels.attention import attention
from jaxformers.kernels.gpu import cudnn
from jaxformers.kernels.linear import linear
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages

# Each side rounds to bfloat16 up to three times, by a part in 2**8 at most, and mostly by far less.
_ROUNDED, _SUMMED = 2**-6, 1e-5
_SCALE = 0.25  # So that a few keys weigh most, and a wrong one shows.
_rng = np.random.default_rng(0)


class Case(NamedTuple):
    is_timed: bool
    run: Callable[..., jax.Array]
    """Takes the operands, and `implementation=`."""
    operands: tuple[Any, ...]
    tolerance: float
    """As a share of the largest number in the same row of the result."""
    cudnn: Callable[..., jax.Array] | None = None


def _normal(*shape: int, dtype: str = "float32") -> Any:
    return _rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def _on_scores(run: Callable[..., Any], tolerance: float, others: Callable[[np.ndarray], tuple]) -> Iterator[Case]:
    for is_timed, rows, vocab in ((False, 3, 130), (True, 1, 50257), (True, 32, 128256)):
        ids = _rng.integers(0, vocab, (rows, 100), np.int32)
        yield Case(is_timed, run, (_normal(rows, vocab), *others(ids)), tolerance)


def _norms() -> Iterator[Case]:
    for is_timed, rows, width, centres in ((False, 3, 200, True), (True, 1, 4096, False), (True, 8192, 768, True)):
        x, (scale, bias) = _normal(rows, width), _normal(2, width)
        operands = (x, scale, bias, _normal(rows, width)) if centres else (x, scale, None)
        run = functools.partial(layer_norm, epsilon=1e-5, centres=centres, dtype=None if centres else "bfloat16")
        yield Case(is_timed, run, operands, _SUMMED if centres else _ROUNDED)


def _attentions(rows_a_line: int) -> Iterator[Case]:
    for is_timed, (lines, length, kv_heads, group, depth), causal, window, dtype in (
        (False, (2, 70, 1, 2, 24), True, 9, "bfloat16"),
        (False, (2, 130, 2, 1, 80), False, 40, "float16"),
        (True, (16, 512, 12, 1, 64), False, None, "bfloat16"),
        (True, (4, 512, 8, 4, 128), True, None, "bfloat16"),
    ):
        places: Any = np.tile(np.arange(length, dtype=np.int32), (lines, 1))
        rows, indices = np.divmod(places, -(-length // rows_a_line))
        rows[0, -5:] = -1
        mask = Mask(rows, indices, rows, indices, causal, window, one_row=rows_a_line == 1)
        qkv = _normal(lines, length, kv_heads, group + 2, depth, dtype=dtype)
        qkv[0, -1, :, -2:] = np.nan  # Padding, which nothing may see.
        bias = _normal(kv_heads * group, 33) if dtype == "float16" else None
        rival = cudnn.kernel_for(dtype, depth, mask, _SCALE) if bias is None else None
        yield Case(is_timed, functools.partial(attention, scale=_SCALE), (qkv, qkv, qkv, mask, bias), _ROUNDED, rival)


def _paged_attentions() -> Iterator[Case]:
    def run(pages: Pages, *operands: Any, **options: Any) -> Any:
        return paged_attention(pages, jnp.int32(1), *operands, scale=_SCALE, **options)[0]

    for is_timed, (sequences, length, new), (kv_heads, group, depth), window, dtype in (
        (False, (2, 150, 1), (1, 3, 32), 70, "float16"),
        (False, (2, 300, 270), (2, 1, 80), None, "bfloat16"),
        (True, (1, 2000, 1), (8, 4, 128), None, "bfloat16"),
        (True, (32, 500, 1), (12, 1, 64), None, "bfloat16"),
        (True, (2, 1024, 1024), (8, 2, 128), None, "bfloat16"),
    ):
        each = -(-length // PAGE_TOKENS)
        pages = Pages(_normal(sequences * each, 2, PAGE_TOKENS, kv_heads, 2, depth, dtype=dtype), None)
        starts, indices = np.meshgrid(np.arange(sequences) * each, np.arange(length - new, length), indexing="ij")
        numbers = (_rng.permutation(sequences * each), starts.reshape(1, -1), indices.reshape(1, -1))
        where = PageMap._make(x.astype(np.int32) for x in numbers)
        qkv = _normal(1, sequences * new, kv_heads, group + 2, depth, dtype=dtype)
        # A timed case writes nothing, or it would time a copy of the pool.
        written, bias = (None, None) if is_timed else (qkv, _normal(kv_heads * group, 33))
        yield Case(
            is_timed, functools.partial(run, window=window), (pages, qkv, written, written, where, bias), _ROUNDED
        )


def _products(kind: Any, sizes: list[tuple[int, int, int]]) -> Iterator[Case]:
    """Of rows, inputs and outputs. The first sizes are awkward."""
    for number, (rows, inputs, outputs) in enumerate(sizes):
        weight: Any = _normal(outputs, inputs, dtype="bfloat16") / jnp.bfloat16(inputs**0.5)
        if kind is not None:
            layout = kind.layout(outputs, inputs)
            values = _rng.integers(0, 256, layout["values"].shape, np.uint8)
            scales = (_rng.uniform(1, 2, layout["scales"].shape) / 1000 / inputs**0.5).astype(layout["scales"].dtype)
            weight = kind(values, scales, _normal(inputs), np.exp(_normal(inputs) / 4), _normal(outputs))
        operands = (_normal(rows, inputs, dtype="bfloat16"), weight, _normal(outputs))
        if outputs > inputs:
            yield Case(number > 0, functools.partial(linear, activation="gelu", dtype="bfloat16"), operands, _ROUNDED)
        else:
            yield Case(number > 0, linear, (*operands, _normal(rows, outputs)), _ROUNDED)


_FEW_ROWS = [(3, 192, 72), (1, 768, 3072), (1, 14336, 4096), (32, 4096, 6144), (256, 4096, 4096)]
CASES: dict[str, Callable[[], Iterator[Case]]] = {
    "strided_fill": lambda: _on_scores(kernels.strided_fill, 0, lambda ids: (-1.0, 7, 18)),
    "indexed_fill": lambda: _on_scores(kernels.indexed_fill, 0, lambda ids: (-1.0, ids)),
    "logsumexp": lambda: _on_scores(kernels.logsumexp, _SUMMED, lambda ids: ()),
    "penalize_previous_tokens": lambda: _on_scores(kernels.penalize_previous_tokens, _SUMMED, lambda ids: (ids, 1.2)),
    "layer_norm": _norms,
    "attention": lambda: _attentions(1),
    "packed_attention": lambda: _attentions(5),
    "paged_attention": _paged_attentions,
    "product_of_few_rows": lambda: _products(None, _FEW_ROWS),
    "product_of_many_rows": lambda: _products(None, [(261, 192, 8), (8192, 768, 3072), (2048, 4096, 4096)]),
    "int8_product": lambda: _products(Int8Matrix, _FEW_ROWS),
    "int4_product": lambda: _products(Int4Matrix, _FEW_ROWS),
}
"""For each of `cards.KERNELS`."""
