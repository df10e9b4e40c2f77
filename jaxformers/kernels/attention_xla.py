"""Attention in plain XLA operations: the reference, and what derivatives, exports and TPUs run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformers.kernels.mask import Mask

Queries = Float[Array, "batch queries heads depth"]
Keys = Float[Array, "batch keys kv_heads depth"]
Joined = Float[Array, "batch tokens kv_heads parts depth"]
"""As one product gives them: for each key head its queries, its key and its value.

Passed for any of the three, it spares a copy of that part.
"""
Weights = Float[Array, "batch heads queries keys"]
RelativeBias = Float[Array, "heads distances"]
"""Added to the scores, by a query's index less the key's. The middle entry is for 0, and the ends hold beyond."""
PairBias = Callable[[Array, Array, Array], Array]
"""What is added to the scores, from the queries, the keys, and each query's index less each key's."""
Bias = RelativeBias | PairBias | None

_FULL = jax.lax.Precision.HIGHEST
# Up to this length, all the scores of a head take 4 MB. Longer rows go a block of queries at a time.
_LONGEST_AT_ONCE = 1024
_BLOCK = 64


def split_joined(qkv: Joined) -> tuple[Queries, Keys, Keys]:
    return jax.lax.collapse(qkv[:, :, :, :-2], 2, 4), qkv[:, :, :, -2], qkv[:, :, :, -1]


def part_of(x: Queries | Keys | Joined, part: int) -> Array:
    """The queries (0), keys (1) or values (2), whether or not they came joined."""
    return split_joined(x)[part] if x.ndim == 5 else x


def attend(
    query: Queries,
    key: Keys,
    value: Keys,
    mask: Mask,
    bias: Bias = None,
    *,
    scale: float,
    drop: Callable[[Weights, Array | None], Weights] | None = None,
) -> Queries:
    """`drop(weights, block)` applies dropout. `block` numbers the blocks of a long row, and is otherwise None."""

    def attend_some(query: Queries, key: Keys, value: Keys, visible: Array, distances: Array, block: Any) -> Queries:
        weights = attention_weights(query, key, visible, scale, added_scores(bias, query, key, distances))
        return weighted_values(weights if drop is None else drop(weights, block), value)

    (batch, queries, heads, depth), keys = query.shape, key.shape[1]
    if _at_most(queries, _BLOCK) or (_at_most(queries, _LONGEST_AT_ONCE) and _at_most(keys, _LONGEST_AT_ONCE)):
        return attend_some(query, key, value, mask.dense(), mask.distances(), None)

    @jax.checkpoint  # Or a backward pass would keep the scores of every block.
    def attend_block(block: Array) -> Queries:
        chosen = jnp.minimum(block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32), queries - 1)
        asking, visible, distances = query[:, chosen], mask.dense(chosen), mask.distances(chosen)

        def over_all_keys() -> Queries:
            return attend_some(asking, key, value, visible, distances, block)

        if mask.window is None or _at_most(keys, span := _BLOCK + 2 * mask.window):
            return over_all_keys()
        # Unless a row has holes, the keys of a window lie next to each other.
        seen = visible.any((0, 1))
        near = seen.argmax().astype(jnp.int32) + jnp.arange(span, dtype=jnp.int32)

        def over_near_keys() -> Queries:
            places = jnp.minimum(near, keys - 1)
            shown = visible[..., places] & (near < keys)[None, None]
            return attend_some(asking, key[:, places], value[:, places], shown, distances[..., places], block)

        return jax.lax.cond((seen & (jnp.arange(keys) > near[-1])).any(), over_all_keys, over_near_keys)

    count = (queries + _BLOCK - 1) // _BLOCK
    blocks = jax.lax.map(attend_block, jnp.arange(count, dtype=jnp.int32))
    padded = blocks.swapaxes(0, 1).reshape(batch, count * _BLOCK, heads, depth)
    # A slice would need proof that it fits, which an export's symbolic length cannot give.
    return padded[:, jnp.arange(queries)]


def _at_most(size: Any, limit: int) -> bool:
    try:
        return bool(size <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def keep_nan_in_its_row(key: Keys, value: Keys, mask: Mask) -> tuple[Keys, Keys]:
    return (key, value) if mask.cached else move_nan_to_keys(key, value)


def move_nan_to_keys(key: Keys, value: Keys) -> tuple[Keys, Keys]:
    """A hidden value is multiplied by zero, which would carry its NaN or infinity to every query.

    A hidden key's score is replaced outright, so only the queries that see it become NaN.
    """
    finite = jnp.isfinite(value)
    return jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)


def added_scores(bias: Bias, query: Queries, key: Keys, distances: Int[Array, "batch queries keys"]) -> Weights | None:
    return bias(query, key, distances) if callable(bias) else bias_by_pair(bias, distances)


def bias_by_pair(bias: RelativeBias | None, distances: Int[Array, "batch queries keys"]) -> Weights | None:
    if bias is None:
        return None
    reach = bias.shape[1] // 2
    return bias[:, jnp.clip(distances, -reach, reach) + reach].swapaxes(0, 1)


def products(query: Queries, key: Keys, scale: float, bias: Weights | None) -> Weights:
    """The scores before any mask, in float32."""
    batch, queries, heads, depth = query.shape
    kv_heads = key.shape[2]
    grouped = query.reshape(batch, queries, kv_heads, heads // kv_heads, depth)
    # Scaling the queries is less work, but in 16 bits it would round them again.
    before, after = (scale, 1.0) if query.dtype == jnp.float32 else (1.0, scale)
    scores = _product("bqhgd,bkhd->bhgqk", grouped * before, key) * after
    scores = scores.reshape(batch, heads, queries, key.shape[1])
    return scores if bias is None else scores + bias


def attention_weights(
    query: Queries,
    key: Keys,
    visible: Bool[Array, "batch queries keys"],
    scale: float,
    bias: Weights | None,
    edit: Callable[[Weights], Weights] | None = None,
) -> Weights:
    """In float32, whatever the type of the operands. `edit` may change the scores, but cannot show a hidden key."""
    scores = products(query, key, scale, bias)
    # Masking by selection, with a finite floor, keeps a fully masked row and its gradient finite.
    floor = jnp.finfo(scores.dtype).min
    scores = jnp.where(visible[:, None], scores, floor)
    if edit is not None:
        scores = jnp.where(visible[:, None], jnp.maximum(edit(scores), floor / 2), floor)
    return jnp.where(visible.any(-1)[:, None, :, None], jax.nn.softmax(scores), 0)


def weighted_values(weights: Weights, value: Keys) -> Queries:
    batch, heads, queries, keys = weights.shape
    kv_heads, depth = value.shape[2:]
    grouped = weights.astype(value.dtype).reshape(batch, kv_heads, heads // kv_heads, queries, keys)
    return _product("bhgqk,bkhd->bqhgd", grouped, value).reshape(batch, queries, heads, depth)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=_FULL, preferred_element_type=jnp.float32)
