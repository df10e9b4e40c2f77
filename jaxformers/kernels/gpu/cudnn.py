"""cuDNN's fused attention, with the operands of the reference."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxformers.kernels.attention_xla import keep_nan_in_its_row, part_of
from jaxformers.kernels.gpu import cards
from jaxformers.kernels.gpu.padding import pad_to
from jaxformers.kernels.mask import Mask

_ALIGNMENT = 8
_LONGEST_SPELLED_OUT = 512
# JAX hides a key by adding -2**41. No sound model's keys come near this.
_LARGEST_KEY = 2.0**20


def kernel_for(dtype: str, depth: int, mask: Mask, scale: float) -> Callable[..., Array] | None:
    """The form that can take this mask, if any."""
    if dtype not in ("bfloat16", "float16") or depth % _ALIGNMENT or not cards.has_cudnn_attention():
        return None
    if mask.one_row and (mask.causal or mask.window is None):
        return functools.partial(by_lengths, scale=scale)
    # cuDNN applies a mask by adding a large number, and float16 has none that is sure to outweigh every score.
    if dtype == "bfloat16" and max(mask.query_rows.shape[1], mask.key_rows.shape[1]) <= _LONGEST_SPELLED_OUT:
        return functools.partial(by_pairs, scale=scale)
    return None


def by_lengths(query: Array, key: Array, value: Array, mask: Mask, bias: None = None, *, scale: float) -> Array:
    """cuDNN takes padding only at the end, so real tokens are moved to the front."""

    @jax.custom_batching.sequential_vmap
    def run(query: Array, key: Array, value: Array, mask: Mask) -> Array:
        queries = _real_first(mask.query_rows, mask.query_indices)
        keys = _real_first(mask.key_rows, mask.key_indices)
        query_counts, key_counts = ((rows >= 0).sum(1, dtype=jnp.int32) for rows in (mask.query_rows, mask.key_rows))
        operands = (_take(query, queries), _take(key, keys), _take(value, keys))
        heads = jax.nn.dot_product_attention(
            *(pad_to(x, _ALIGNMENT, 1, 1) for x in operands),
            query_seq_lengths=jnp.maximum(query_counts, 1),
            key_value_seq_lengths=jnp.maximum(key_counts, 1),
            is_causal=mask.causal,
            local_window_size=None if mask.window is None else (mask.window - 1, 0),
            scale=scale,
            implementation="cudnn",
        )
        heads = _take(heads[:, : query.shape[1]], jnp.argsort(queries, 1))
        return _where_seeing((mask.query_rows >= 0) & (key_counts[:, None] > 0), heads)

    return run(part_of(query, 0), *keep_nan_in_its_row(part_of(key, 1), part_of(value, 2), mask), mask)


def by_pairs(query: Array, key: Array, value: Array, mask: Mask, bias: None = None, *, scale: float) -> Array:
    """For short lines that lengths cannot describe. JAX's public call has no form for packed rows."""

    # JAX's own rule for vmap cannot take a mask that the heads share.
    @jax.custom_batching.sequential_vmap
    def run(query: Array, key: Array, value: Array, visible: Array) -> Array:
        q, k, v = (pad_to(x, _ALIGNMENT, 1, 1) for x in (query, key, value))
        shown = pad_to(visible, _ALIGNMENT, _ALIGNMENT)[:, None]
        heads = jax.nn.dot_product_attention(q, k, v, mask=shown, scale=scale, implementation="cudnn")
        return _where_seeing(visible.any(-1), heads[:, : query.shape[1]])

    # cuDNN hides a key by adding a large number to its score. So it is given no key that could outweigh that or be
    # NaN, and the queries that see such a key become NaN afterwards.
    query, key, value, visible = part_of(query, 0), part_of(key, 1), part_of(value, 2), mask.dense()
    is_sound = (jnp.abs(key) < _LARGEST_KEY) & jnp.isfinite(value)
    heads = run(query, jnp.where(is_sound, key, 0), jnp.where(is_sound, value, 0), visible)
    is_spoilt = (visible & ~is_sound.all((2, 3))[:, None]).any(-1)
    return jnp.where(is_spoilt[..., None, None], jnp.nan, heads)


def _real_first(rows: Int[Array, "batch tokens"], indices: Int[Array, "batch tokens"]) -> Int[Array, "batch tokens"]:
    return jnp.lexsort((indices, rows < 0))


def _take(x: Array, places: Int[Array, "batch tokens"]) -> Array:
    return jnp.take_along_axis(x, places[..., None, None], 1, mode="clip")


def _where_seeing(sees_a_key: Array, heads: Array) -> Array:
    return jnp.where(sees_a_key[..., None, None], heads.astype(jnp.float32), 0)
