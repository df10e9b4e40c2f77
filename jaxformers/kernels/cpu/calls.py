"""The custom calls as JAX functions, with the arguments of their references."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.delta_rule_xla import DeltaInputs, DeltaWeights, Moves
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.matrices import Weight, as_matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.kernels.pages import PageMap, Pages

FUSED_ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh", "silu")  # In the order of kernels.h.


def _call(target: str, shape: tuple[int, ...], *operands: Any, **attributes: Any) -> Array:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.ffi.ffi_call(f"jaxformers_{target}", result, vmap_method="sequential")(*operands, **attributes)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _vector(x: Array | None) -> Any:
    """An operand that is left out is passed with no elements."""
    return np.zeros(0, np.float32) if x is None else x


def _summand(x: Array | None) -> Any:
    return np.zeros((0, 0), np.float32) if x is None else _rows(x)


def _count(live: Array | None) -> Any:
    return np.zeros(0, np.int32) if live is None else live[None]


def _heads(query: Array) -> int:
    """Joined, the queries of each key head come before its key and its value."""
    return query.shape[2] * (query.shape[3] - 2) if query.ndim == 5 else query.shape[2]


def _by_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under `vmap`, fold the mapped axis of the first argument into its rows, so weights are read once."""
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def rule(size: int, mapped: Any, per_row: Any, *shared: Any) -> tuple[Array, bool]:
        if not any(jax.tree.leaves(mapped[1:])) and all(jax.tree.leaves(mapped[0])):
            return batched(per_row, *shared), True
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(function, axes)(per_row, *shared), True

    return batched


def linear(
    x: Array, weight: Weight, bias: Array | None, residual: Array | None, live: Array | None, *, activation: str
) -> Array:
    if activation not in FUSED_ACTIVATIONS:
        y = ACTIVATIONS[activation](linear(x, weight, bias, None, live, activation="identity"))
        return y if residual is None else y + residual

    def product(per_row: tuple[Array, Array | None], weight: Weight, bias: Array | None) -> Array:
        x, residual = per_row
        rows, code = _rows(x).astype(jnp.float32), np.int32(FUSED_ACTIVATIONS.index(activation))
        operands = (rows, _count(live), _vector(bias), _summand(residual), *jax.tree.leaves(weight))
        y = _call(as_matrix(weight).native_product, (len(rows), weight.shape[0]), *operands, activation=code)
        return y.reshape(*x.shape[:-1], weight.shape[0])

    return (_by_rows(product) if live is None else product)((x, residual), weight, bias)


def routed_linear(x: Array, weight: Weight, chosen: Array, *, count: int) -> Array:
    target, shape = f"routed_{as_matrix(weight).native_product}", (*chosen.shape, weight.shape[0] // count)
    return _call(target, shape, x, chosen, *jax.tree.leaves(weight), count=np.int32(count))


def delta_rule(
    states: Array, layer: Array, inputs: DeltaInputs, weights: DeltaWeights, moves: Moves, *, epsilon: float
) -> tuple[Array, Array]:
    by_token = [jax.lax.collapse(one, 0, 2) for one in (*inputs, *moves)]
    results = [jax.ShapeDtypeStruct(one.shape, jnp.float32) for one in (by_token[1], states)]
    call = jax.ffi.ffi_call("jaxformers_delta_rule", results, input_output_aliases={0: 1}, vmap_method="sequential")
    out, states = call(states, layer[None], *by_token, *weights, epsilon=np.float32(epsilon))
    return out.reshape(inputs.gate.shape), states


def int8_rows(table: Int8Matrix, ids: Array) -> Array:
    outputs, inputs = table.shape

    def rows(ids: Array, table: Int8Matrix) -> Array:
        operands = (ids.ravel().astype(jnp.int32), table.values, table.scales, table.gain)
        return _call("int8_rows", (ids.size, inputs), *operands, outputs=np.int32(outputs)).reshape(*ids.shape, inputs)

    return _by_rows(rows)(ids, table)


def attention(
    query: Array, key: Array, value: Array, mask: Mask, bias: Array | None, *, scale: float, coarse: bool
) -> Array:
    batch, queries = query.shape[:2]
    heads, kv_heads, depth = _heads(query), key.shape[2], key.shape[-1]
    by_key_head = query.reshape(batch, queries, kv_heads, math.prod(query.shape[2:]) // kv_heads)
    # A cache goes in as it is: given a reshaped one, XLA copies it at every step.
    operands = (by_key_head, jax.lax.collapse(key, 3), jax.lax.collapse(value, 3))
    places = (mask.query_rows, mask.query_indices, mask.key_rows, mask.key_indices)
    table = np.zeros((0, 0), np.float32) if bias is None else bias
    attributes = {"causal": np.bool_(mask.causal), "window": np.int32(mask.window or 0), "scale": np.float32(scale)}
    attributes["coarse"] = np.bool_(coarse)
    return _call("attention", (batch, queries, heads, depth), *operands, *places, table, **attributes)


def paged_attention(
    pages: Pages,
    layer: Array,
    query: Array | None,
    key: Array | None,
    value: Array | None,
    where: PageMap,
    bias: Array | None,
    *,
    scale: float,
    window: int | None,
) -> tuple[Array | None, Pages]:
    kv_heads, _, depth = pages.stored.shape[3:]
    heads = 0 if query is None else _heads(query)
    tokens, nothing = where.starts.size, np.zeros((0,) * 5, np.float32)
    scales = nothing if pages.scales is None else pages.scales
    parts = [nothing.reshape(0, 0, 0) if x is None else x.reshape(tokens, kv_heads, -1) for x in (query, key, value)]
    table = nothing.reshape(0, 0) if bias is None else bias
    results: list[Any] = [jax.ShapeDtypeStruct((tokens, heads, depth), jnp.float32), pages.stored, scales]
    in_place = {0: 1} if pages.scales is None else {0: 1, 1: 2}
    call = jax.ffi.ffi_call("jaxformers_paged_attention", results, input_output_aliases=in_place)
    operands = (pages.stored, scales, layer[None], *parts, where.table, where.starts.ravel(), where.indices.ravel())
    out, stored, scales = call(*operands, table, window=np.int32(window or 0), scale=np.float32(scale))
    pages = Pages(stored, None if pages.scales is None else scales)
    return None if query is None else out.reshape(*where.starts.shape, heads, depth), pages


def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None,
    residual: Array | None,
    live: Array | None,
    *,
    epsilon: float,
    centres: bool,
    offset: float,
    adds_after: bool,
) -> Array:
    attributes = {"epsilon": np.float32(epsilon), "centres": np.bool_(centres)}
    attributes |= {"offset": np.float32(offset), "adds_after": np.bool_(adds_after)}

    def norm(summands: tuple[Array, Array | None], scale: Array, bias: Array | None) -> Array:
        x, residual = summands
        operands = (_rows(x), _count(live), _summand(residual), scale, _vector(bias))
        return _call("layer_norm", _rows(x).shape, *operands, **attributes).reshape(x.shape)

    return (_by_rows(norm) if live is None else norm)((x, residual), scale, bias)


def gate(x: Array, live: Array | None, *, groups: int, activation: str) -> Array:
    size, code = x.shape[-1] // (2 * groups), np.int32(FUSED_ACTIVATIONS.index(activation))

    def gated(x: Array) -> Array:
        halves = x.reshape(-1, groups, 2, size)
        y = _call("gate", (len(halves), groups, size), halves, _count(live), activation=code)
        return y.reshape(*x.shape[:-1], groups * size)

    return (_by_rows(gated) if live is None else gated)(x)


def rotate_heads(
    qkv: Array,
    angles: tuple[Array, Array],
    scales: tuple[Array, Array] | None,
    live: Array | None,
    *,
    epsilon: float,
    offset: float,
) -> Array:
    by_token = jax.lax.collapse(qkv, 0, 2)
    tables = (_rows(jnp.broadcast_to(table, (*qkv.shape[:2], *table.shape[2:]))) for table in angles)
    operands = (by_token, _count(live), *tables, *map(_vector, scales or (None, None)))
    attributes = {"epsilon": np.float32(epsilon), "offset": np.float32(offset)}
    return _call("rotate_heads", by_token.shape, *operands, **attributes).reshape(qkv.shape)


def sample(
    logits: Array, scores: Array | None, changes: Array, settings: Array, allowed: Array | None, *, count: int
) -> tuple[Array, Array]:
    rows = len(logits)
    results = jax.ShapeDtypeStruct((rows, 2, count), jnp.int32), jax.ShapeDtypeStruct((rows, 3, count), jnp.float32)
    own_scores = np.zeros((0, 0), np.float32) if scores is None else scores
    bits = np.zeros((0, 0), np.uint32) if allowed is None else allowed
    ids, values = jax.ffi.ffi_call("jaxformers_sample", results)(logits, own_scores, changes, settings, bits)
    return ids, values
