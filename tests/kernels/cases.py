"""Seeded operands for the kernels that have a native form, each with its XLA reference's result."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxformers.kernels import activations
from jaxformers.kernels.attention import attention
from jaxformers.kernels.cpu import library
from jaxformers.kernels.delta_rule import delta_rule_in_slots
from jaxformers.kernels.delta_rule_xla import CONTINUES, EMPTY, PADDING, DeltaInputs, DeltaWeights, Moves
from jaxformers.kernels.gating import gate
from jaxformers.kernels.linear import linear
from jaxformers.kernels.look_up import take_rows
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import to_int8
from jaxformers.kernels.matrices.quantized import integer_product, round_blocks, round_sets
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages
from jaxformers.kernels.rotary import Rotation, rotate_heads
from jaxformers.kernels.sampling import Settings, all_allowed, sample

ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh", "silu")
QUANTIZED = ("int8", "int4")
needs_native = pytest.mark.skipif(bool(library.why_unavailable()), reason="the native kernels are not built")
each_back_end = pytest.mark.parametrize("implementation", ["xla", pytest.param("native", marks=needs_native)])


class Case(NamedTuple):
    kernel: Any
    operands: tuple
    options: dict

    @property
    def is_coarse(self):
        has_int16_pages = self.kernel is attend_in_pages and self.operands[0].scales is not None
        return self.options.get("coarse", has_int16_pages)

    def run(self, implementation):
        return np.asarray(self.kernel(*self.operands, **self.options, implementation=implementation))


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def summands(rng, rows, outputs):
    """A bias and a residual, either of which may be left out."""
    return normal(rng, outputs) if rows % 2 else None, normal(rng, rows, outputs) if rows % 3 else None


def quantized_case(rng, rows, inputs, outputs, activation, dtype, extreme=False):
    # Small integers and powers of two keep the rotation exact, so that no last bit can flip a rounding.
    x = rng.integers(-500, 500, (rows, inputs)).astype(np.float32) / 64
    center = rng.integers(-8, 8, inputs).astype(np.float32)
    gain = 2.0 ** rng.integers(-2, 3, inputs).astype(np.float32)
    matrix = to_int8(normal(rng, outputs, inputs) / inputs**0.5, center, gain)
    if dtype == "int4":
        layout = Int4Matrix.layout(outputs, inputs)
        values = rng.integers(0, 256, layout["values"].shape, np.uint8)
        matrix = Int4Matrix(values, matrix.scales.astype(jnp.bfloat16), center, gain, matrix.offset)
    if extreme:
        # One spike rotates to 127 in every place, and meets weights at either end of their range.
        x = np.tile(center, (rows, 1))
        x[1:, ::128] += np.where(np.arange(1, rows) % 2, 2.0**30, -(2.0**30))[:, None]
        values = np.zeros(matrix.values.shape, np.uint8)
        values[:, :, :, ::2] = 255
        matrix = type(matrix)(values, matrix.scales, matrix.center, matrix.gain, matrix.offset)
    return Case(linear, (x, matrix, *summands(rng, rows, outputs)), {"activation": activation})


def float_case(rng, rows, inputs, outputs, activation, dtype):
    x = normal(rng, rows, inputs).astype(jnp.dtype(dtype)).astype(np.float32) * 4
    weight = (normal(rng, outputs, inputs) / np.float32(inputs**0.5)).astype(jnp.dtype(dtype))
    return Case(linear, (x, weight, *summands(rng, rows, outputs)), {"activation": activation})


def line_mask(rows, **options):
    """For lines whose tokens attend to each other."""
    rows = np.array(rows, np.int32)
    indices = np.array([[(line[:at] == row).sum() for at, row in enumerate(line)] for line in rows], np.int32)
    return Mask(rows, indices, rows, indices, **options)


def visible_by_loops(mask):
    """What each query sees, worked out apart from `Mask.dense`."""
    visible = np.zeros((*mask.query_rows.shape, mask.key_rows.shape[1]), bool)
    for line, query in zip(*np.nonzero(mask.query_rows >= 0), strict=True):
        index, indices = int(mask.query_indices[line, query]), mask.key_indices[line]
        seen = mask.key_rows[line] == mask.query_rows[line, query]
        if mask.causal:
            seen &= indices <= index
        if mask.window:
            seen &= (index - mask.window < indices) & (indices < index + mask.window)
        visible[line, query] = seen
    return visible


def exact_weights(q, k, mask, scale, bias=None):
    visible, k = visible_by_loops(mask), np.repeat(k, q.shape[2] // k.shape[2], 2)
    scores = np.where(visible[:, None], np.einsum("bqhd,bkhd->bhqk", q.astype(float), k.astype(float)) * scale, -1e300)
    if bias is not None:
        reach, distances = bias.shape[1] // 2, mask.query_indices[:, :, None] - mask.key_indices[:, None]
        for head, table in enumerate(bias):  # np.interp holds the ends, as the bias does.
            scores[:, head] += np.interp(distances, np.arange(-reach, reach + 1), table)
    return scipy.special.softmax(scores, -1) * visible.any(-1)[:, None, :, None]


def exact_average(weights, v):
    return np.einsum("bhqk,bkhd->bqhd", weights, np.repeat(v, weights.shape[1] // v.shape[2], 2).astype(float))


def attention_case(rng, queries, keys, heads, depth, kv_heads=None, reach=None, **options):
    """A line of runs, one of interleaved rows, and one with holes that ends in padding."""
    q = normal(rng, 3, queries, heads, depth)
    k, v = normal(rng, 2, 3, keys, kv_heads or heads, depth)
    query_rows, key_rows = (
        np.array([np.arange(size) // 40, rng.integers(-2, 2, size), -1 * (rng.random(size) < 0.3)], np.int32)
        for size in (queries, keys)
    )
    query_rows[2, queries // 2 + 1 :] = -1
    query_indices, key_indices = (np.tile(np.arange(size, dtype=np.int32), (3, 1)) for size in (queries, keys))
    mask = Mask(query_rows, query_indices + np.int32(options.pop("start", 0)), key_rows, key_indices, **options)
    return Case(
        attention,
        (q, k, v, mask, None if reach is None else 3 * normal(rng, heads, 2 * reach + 1)),
        {"scale": depth**-0.5},
    )


def stale_pages(count, kv_heads, depth, dtype):
    """Two layers, as a sequence that held NaN would have left them."""
    shape = (count, 2, PAGE_TOKENS, kv_heads, 2, depth)
    if dtype != "int16":
        return Pages(np.full(shape, np.nan, jnp.dtype(dtype)), None)
    return Pages(np.full(shape, -32768, np.int16), np.full(shape[:-1], np.nan, np.float32))


def attend_in_pages(pages, query, key, value, where, bias, **options):
    return paged_attention(pages, np.int32(1), query, key, value, where, bias, **options)[0]


def paged_case(rng, lengths, heads, kv_heads, depth, dtype, window=None, reach=None):
    """Whole sequences in shuffled pages. Padding parts each one's last token from the others, as in decoding."""
    sizes = [-(-length // PAGE_TOKENS) for length in lengths]
    firsts = np.cumsum([0, *sizes]).tolist()
    starts = [
        one for first, length in zip(firsts, lengths, strict=False) for one in (*[first] * (length - 1), -1, first)
    ]
    indices = [index for length in lengths for index in (*range(length - 1), 0, length - 1)]
    where = PageMap(*(np.array(x, np.int32) for x in (rng.permutation(firsts[-1]), [starts], [indices])))
    query, (key, value) = normal(rng, 1, len(starts), heads, depth), normal(rng, 2, 1, len(starts), kv_heads, depth)
    bias = None if reach is None else 3 * normal(rng, heads, 2 * reach + 1)
    operands = (stale_pages(firsts[-1], kv_heads, depth, dtype), query, key, value, where, bias)
    return Case(attend_in_pages, operands, {"scale": depth**-0.5, "window": window})


def sampled(logits, changes, settings, allowed, implementation):
    ids, values = sample(logits, None, changes, settings, allowed, implementation=implementation)
    return np.concatenate([np.asarray(values), np.asarray(ids, np.float32)], 1)


def sampling_case(rng, vocab):
    """Every row asks for all that it can, so that the whole result means something."""
    rows = [
        {},
        {"normalizes": 1, "renormalizes": 1, "repetition_penalty": 1.5},
        {"presence_penalty": 2, "frequency_penalty": 1},
    ]
    filters = [{}, {"top_k": 9}, {"top_k": 100, "top_p": 0.8}, {"min_p": 0.1, "temperature": 0.7}]
    rows += [{"draws": 1, "uniform": rng.random(), **own} for own in filters * 2]
    settings = np.array([Settings(64, 64, **own) for own in rows], np.float32)
    changes = np.abs(normal(rng, len(rows), 4, 40)).round()
    changes[:, 0] = [[*rng.permutation(vocab)[:30], *[-1] * 10] for _ in rows]
    changes[:, 1, 0] = -np.inf
    allowed = all_allowed(len(rows), vocab)
    allowed[::2] = rng.integers(2**32, size=allowed[::2].shape) | rng.integers(2**32, size=allowed[::2].shape)
    return Case(sampled, (3 * normal(rng, len(rows), vocab), changes, settings, allowed), {})


def joined_case(rng, lengths, depth, group, causal, cached):
    """Packed rows with padding at the end, read from the product that made all of query, key and value."""
    rows = np.concatenate([np.repeat(np.arange(len(lengths)), lengths), [-1] * 3])
    qkv = normal(rng, 2, len(rows), 3, group + 2, depth)
    key, value = (normal(rng, 2, len(rows), 3, depth) if cached else qkv for _ in "kv")
    return Case(
        attention, (qkv, key, value, line_mask([rows, rows[::-1]], causal=causal), None), {"scale": depth**-0.5}
    )


def norm_case(rng, rows, width, centres=True, **options):
    residual = normal(rng, rows, width) if rows % 2 else None
    operands = (normal(rng, rows, width), normal(rng, width), normal(rng, width) if centres else None, residual)
    return Case(
        layer_norm, operands, {"epsilon": 1e-5, "centres": centres, "offset": 0.0, "adds_after": False} | options
    )


def rotating_case(rng, tokens, parts, depth, pairs, has_norms):
    angles = 3 * normal(rng, 1, tokens, pairs)
    scales = (normal(rng, depth), normal(rng, depth)) if has_norms else None
    operands = (normal(rng, 1, tokens, 2, parts, depth), Rotation(np.cos(angles), np.sin(angles)), scales)
    return Case(rotate_heads, operands, {"epsilon": 1e-5, "offset": float(has_norms)})


def advanced(states, inputs, weights, moves, implementation):
    """The results, and then the pool of states."""
    found = delta_rule_in_slots(
        states, np.int32(1), inputs, weights, moves, epsilon=1e-3, implementation=implementation
    )
    return jnp.concatenate(
        [jnp.where((moves.reads != PADDING)[..., None, None], found[0], 0).ravel(), found[1].ravel()]
    )


def delta_case(rng, group, key_depth, value_depth, taps):
    """A prompt that saves a state on its way, a step in place, a draft, a step from a shared state, and padding."""
    reads = [EMPTY, *[CONTINUES] * 69, 0, 1, CONTINUES, CONTINUES, 2, PADDING]
    writes = [*[-1] * 15, 3, *[-1] * 53, 4, 0, 1, 5, 6, 7, -1]
    tokens, channels = (1, len(reads), 2), 2 * key_depth + group * value_depth
    inputs = DeltaInputs(*(normal(rng, *tokens, size) for size in (channels, group * value_depth, 2 * group)))
    weights = DeltaWeights(normal(rng, 2, channels, taps), *normal(rng, 2, 2, group), normal(rng, value_depth))
    moves = Moves(np.int32([reads]), np.int32([writes]))
    return Case(advanced, (normal(rng, 8, 2, 2, weights.state_size), inputs, weights, moves), {})


@functools.cache
def all_cases():
    """{name: (case, expected)}"""
    rng = np.random.default_rng(0)
    sizes = [(1, 1, 1), (1, 768, 130), (2, 127, 63), (7, 129, 65), (129, 3100, 70), (33, 385, 129), (50, 17, 1)]
    sizes += [tuple(rng.integers(1, (40, 400, 200)).tolist()) for _ in range(4)]
    cases = {
        f"{dtype}-extreme": quantized_case(rng, 25, 256, 64, "identity", dtype, extreme=True) for dtype in QUANTIZED
    }
    # A last half block, and enough rows that each thread has its own.
    cases |= {f"{dtype}-bands": quantized_case(rng, 300, 192, 130, "relu", dtype) for dtype in QUANTIZED}
    for index, size in enumerate(sizes):
        activation, dtype = ACTIVATIONS[index % 5], ("float32", "bfloat16", "float16")[index % 3]
        cases |= {f"{kind}-{size}": quantized_case(rng, *size, activation, kind) for kind in QUANTIZED}
        cases[f"{dtype}-{size}"] = float_case(rng, *size, activation, dtype)
    for size in [(1, 1, 1, 1), (1, 129, 12, 64), (2, 50, 3, 7), (9, 31, 2, 80), (127, 127, 3, 20), (129, 129, 4, 32)]:
        cases[f"attention-{size}"] = attention_case(rng, *size)
    cases["attention-grouped"] = attention_case(rng, 45, 45, 6, 20, 2, causal=True)
    cases["attention-grouped-step"] = attention_case(rng, 1, 45, 6, 20, 1, causal=True, window=7, start=30)
    cases["attention-window"] = attention_case(rng, 70, 70, 2, 16, window=5)
    cases["attention-causal-window"] = attention_case(rng, 20, 70, 2, 16, causal=True, window=1, start=10)
    cases["attention-bias"] = attention_case(rng, 70, 70, 4, 16, 2, reach=5, start=2)
    cases["attention-bias-step"] = attention_case(rng, 2, 45, 3, 16, reach=9, start=20)
    # Enough keys a query that they are gathered, with a hole in the row and a line that is all padding.
    holed = line_mask([[0] * 400 + [-1] * 2 + [0] * 40 + [1] * 8, [-1] * 450])
    operands = (normal(rng, 2, 450, 2, 12), *normal(rng, 2, 2, 450, 1, 12), holed, 3 * normal(rng, 2, 257))
    cases["attention-gathered"] = Case(attention, operands, {"scale": 0.3})
    # A chunk of a long prompt, whose heads share their gathered keys.
    indices = np.arange(300, dtype=np.int32)[None]
    chunk = Mask(0 * indices[:, :70], indices[:, 220:290], 0 * indices, indices, causal=True)
    operands = (normal(rng, 1, 70, 9, 12), *normal(rng, 2, 1, 300, 3, 12), chunk, None)
    cases["attention-gathered-chunk"] = Case(attention, operands, {"scale": 0.3})
    # Keys that share one huge channel and queries that share another, as in Pythia. Every third query is blank.
    case = cases["attention-long-vectors"] = attention_case(rng, 70, 70, 2, 16, causal=True)
    queries, keys = case.operands[:2]
    queries[..., :2], keys[..., :2] = (2000, 0), (0, 2000)
    queries[:, ::3] = 0
    for dtype in ("float32", "int16"):
        cases[f"paged-{dtype}"] = paged_case(rng, (1, 15, 16, 17, 130, 700), 6, 2, 20, dtype)
        cases[f"paged-window-{dtype}"] = paged_case(rng, (33, 300), 2, 2, 80, dtype, window=21, reach=9)
    cases |= {f"sampling-{vocab}": sampling_case(rng, vocab) for vocab in (256, 1001)}
    for index, lengths in enumerate([(1,), (3,), (43, 5, 1, 7, 16, 17, 33, 2), (65, 32, 9, 9, 48)]):
        group = (2, 1, 3, 1)[index]
        cases[f"joined-{lengths}"] = joined_case(rng, lengths, 32 - index, group, causal=index > 2, cached=index % 2)
    for name, case in list(cases.items()):
        if case.kernel is attention and case.operands[0].shape[1] > 2:
            cases[f"coarse-{name}"] = case._replace(options=case.options | {"coarse": True})
    for size in [(1, 1), (2, 127), (129, 769)]:
        cases[f"norm-{size}"] = norm_case(rng, *size)
    cases["rms-norm"] = norm_case(rng, 3, 77, centres=False)
    cases["rms-norm-of-a-branch"] = norm_case(rng, 3, 77, centres=False, offset=1.0, adds_after=True)
    cases |= {f"delta-{size}": delta_case(rng, *size) for size in [(2, 12, 7, 3), (1, 32, 80, 4), (3, 5, 1, 1)]}
    for activation, size in zip(ACTIVATIONS, (1, 17, 32, 7, 192), strict=True):
        cases[f"gate-{activation}"] = Case(
            gate, (4 * normal(rng, 50, 6 * size),), {"groups": 3, "activation": activation}
        )
    for size in [(1, 3, 2, 1, False), (70, 5, 80, 10, False), (130, 4, 64, 32, True)]:
        cases[f"rotate-{size}"] = rotating_case(rng, *size)
    for outputs, inputs in [(1, 1), (130, 192), (70, 385)]:
        table = to_int8(normal(rng, outputs, inputs), normal(rng, inputs), np.exp(normal(rng, inputs) / 2))
        cases[f"rows-{inputs}"] = Case(take_rows, (table, np.arange(-1, outputs + 1, dtype=np.int32)), {})
    return {name: (case, case.run("xla")) for name, case in cases.items()}


def product_on(instruction_set, x, matrix):
    """A quantized product's reference, with the rounding that this instruction set uses."""
    return integer_product(
        jnp.asarray(x), jax.device_put(matrix), round_sets if instruction_set == "avx2" else round_blocks
    )


@functools.cache
def cases_for(instruction_set):
    cases = dict(all_cases())
    for name, (case, _) in cases.items() if instruction_set == "avx2" else ():
        if case.kernel is linear and str(case.operands[1].dtype) in QUANTIZED:
            x, matrix, bias, residual = case.operands
            y = jax.jit(product_on, static_argnums=0)(instruction_set, x, matrix) + (0 if bias is None else bias[None])
            y = activations.ACTIVATIONS[case.options["activation"]](y) + (0 if residual is None else residual)
            cases[name] = case, np.asarray(y)
    return cases


def assert_matches(actual, expected, name, case):
    # In coarse attention, each of a chunk's 128 weights is rounded to a 32,000th of their sum: 1e-4 together.
    # Five such deviations cover every element here.
    scale, share = np.abs(expected).max(), 5e-4 if case.is_coarse else 5e-6
    scale = 20 if case.kernel is sampled else scale  # That of the scores, and not of the ids beside them.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * max(scale, 1), err_msg=name, equal_nan=False)
