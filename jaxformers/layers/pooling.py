"""One vector for each row, from its real tokens, however the rows are padded or packed."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.layers.context import Keep
from jaxformers.layers.tokens import Size, Tokens

POOLINGS = ("first", "last", "mean", "max", "mean_sqrt_length", "weighted_mean")


def pool(
    hidden: Float[Array, "batch length width"],
    rows: Int[Array, "batch length"],
    count: Size,
    pooling: str,
    skip: Int[Array, "*each"] | int = 0,
) -> Float[Array, "count width"]:
    """Pool each of `count` rows, leaving out its first `skip` tokens, or its own entry's. An empty row gives zeros."""
    hidden, rows = hidden.reshape(-1, hidden.shape[-1]), rows.ravel()
    if jnp.ndim(skip):
        skip = jnp.asarray(skip).at[rows].get(mode="clip")
    seen = jnp.cumsum(rows >= 0, dtype=jnp.int32)
    rank = seen - jax.ops.segment_min(seen, rows, count).at[rows].get(mode="clip")
    rows = jnp.where(rank >= skip, rows, -1)  # Segment operations drop negative ids.
    lengths = jax.ops.segment_sum(jnp.ones(rows.shape, hidden.dtype), rows, count)[:, None]

    if pooling in ("first", "last"):
        pick = jax.ops.segment_min if pooling == "first" else jax.ops.segment_max
        pooled = hidden.at[pick(jnp.arange(rows.size), rows, count)].get(mode="clip")
    elif pooling == "max":
        pooled = jax.ops.segment_max(hidden, rows, count)
    else:
        weights = (rank + 1 if pooling == "weighted_mean" else jnp.ones_like(rank)).astype(hidden.dtype)[:, None]
        total = jnp.maximum(jax.ops.segment_sum(weights, rows, count), 1)
        divisor = jnp.sqrt(total) if pooling == "mean_sqrt_length" else total
        pooled = jax.ops.segment_sum(hidden * weights, rows, count) / divisor
    return jnp.where(lengths > 0, pooled, 0)


def pooled_tokens(tokens: Tokens, which: str) -> tuple[Keep, Tokens]:
    """What keeps the "first" or "last" pooled token of each row, in one line, and that line."""

    def pick(hidden: Float[Array, "batch length width"]) -> Float[Array, "1 count width"]:
        return pool(hidden, tokens.rows, tokens.row_count, which, tokens.unpooled)[None]

    exists = pick(jnp.ones((*tokens.ids.shape, 1), jnp.float32))[..., 0] > 0
    rows = jnp.where(exists, jnp.arange(tokens.row_count, dtype=jnp.int32)[None], -1)
    zeros = jnp.zeros_like(rows)
    return Keep(pick, rows.max() + 1), Tokens(zeros, zeros, rows, zeros, tokens.row_count)


def pool_at(
    hidden: Float[Array, "batch length width"], tokens: Tokens, token: int | Literal["highest"], which: str = "first"
) -> Float[Array, "count width"]:
    """Each row's state at the "first" or "last" place of an id, or of its highest. Without it, any place counts."""
    fit = tokens.ids if token == "highest" else (tokens.ids == token).astype(jnp.int32)
    best = jax.ops.segment_max(fit.ravel(), tokens.rows.ravel(), tokens.row_count)
    fitting = jnp.where(fit == best.at[tokens.rows].get(mode="clip"), tokens.rows, -1)
    return pool(hidden, fitting, tokens.row_count, which)
