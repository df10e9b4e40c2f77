"""Drawing a token with temperature, top-k, top-p and min-p, without ever sorting the vocabulary."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformers.decoding.rules import Rules

_SHORTLIST = 64
_BLOCK = 256


def sample(scores: Float[Array, "rows vocab"], uniform: Float[Array, " rows"], rules: Rules) -> Int[Array, " rows"]:
    """One token a row, chosen by that row's rules and uniform number. For a row that does not draw it means nothing."""

    def from_all() -> Array:
        return _draw(_filtered_weights(scores, rules), uniform)

    def from_shortlist() -> Array:
        best, ids = jax.lax.top_k(scores, _SHORTLIST)
        return jnp.take_along_axis(ids, _draw(_filtered_weights(best, rules), uniform)[:, None], -1)[:, 0]

    if scores.shape[-1] <= _SHORTLIST:
        return from_all()
    # The two ways make different tokens of one number, so a row's way must not depend on its neighbours.
    is_short, draws = rules.top_k <= _SHORTLIST, rules.draws[:, 0]
    unused = functools.partial(jnp.zeros, len(scores), jnp.int32)
    shortlisted = jax.lax.cond((draws & is_short).any(), from_shortlist, unused)
    return jnp.where(is_short, shortlisted, jax.lax.cond((draws & ~is_short).any(), from_all, unused))


def may_be_drawn(scores: Float[Array, "rows vocab"], least: int, rules: Rules) -> Bool[Array, "rows vocab"]:
    """What the filters leave, but never fewer than the `least` best."""
    return (_filtered_weights(scores, rules) > 0) | (scores >= jax.lax.top_k(scores, least)[0][:, -1:])


def _filtered_weights(scores: Float[Array, "rows count"], rules: Rules) -> Float[Array, "rows count"]:
    """Unnormalised probabilities, zero outside the top k, then outside the nucleus, then below `min_p`."""
    below_best = scores - scores.max(-1, keepdims=True)
    weights = jnp.exp(below_best / jnp.maximum(rules.temperature[:, None], jnp.finfo(jnp.float32).tiny))
    top_k = rules.top_k.astype(jnp.float32)
    weights = _keep_largest(weights, jnp.ones_like(weights), top_k, rules.top_k < scores.shape[-1])
    weights = _keep_largest(weights, weights, rules.top_p * weights.sum(-1), rules.top_p < 1)
    return jnp.where(weights >= rules.min_p[:, None], weights, 0)  # The best has a weight of 1.


def _keep_largest(weights: Array, amounts: Array, needed: Array, enabled: Array) -> Array:
    """Keep the fewest of the largest `weights` whose `amounts` reach `needed`.

    Floats from 0 to 1 are ordered like their bits, so the exact cut-off is found one bit at a time.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_bit(index: Array, cutoff: Array) -> Array:
        higher = cutoff | (1 << (29 - index))
        return jnp.where(jnp.where(bits >= higher[:, None], amounts, 0).sum(-1) >= needed, higher, cutoff)

    cutoff = jax.lax.fori_loop(0, jnp.where(enabled.any(), 30, 0), try_bit, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= jnp.where(enabled, cutoff, 0)[:, None], weights, 0)


def _draw(weights: Float[Array, "rows count"], uniform: Float[Array, " rows"]) -> Int[Array, " rows"]:
    """Invert the cumulative distribution: over blocks, then within one, which is faster and rounds less."""
    blocks = jnp.pad(weights, ((0, 0), (0, -weights.shape[-1] % _BLOCK))).reshape(len(weights), -1, _BLOCK)
    totals = blocks.sum(-1)
    block, left = _locate(totals, uniform * totals.sum(-1))
    return block * _BLOCK + _locate(blocks[jnp.arange(len(weights)), block], left)[0]


def _locate(weights: Array, target: Array) -> tuple[Array, Array]:
    """The last entry of some weight that starts at or before `target`, and how far into it that lies."""
    starts = jnp.cumsum(jnp.pad(weights, ((0, 0), (1, 0)))[:, :-1], -1)
    reached = (starts <= target[:, None]) & (weights > 0)
    index = jnp.where(reached, jnp.arange(weights.shape[-1], dtype=jnp.int32)[None], 0).max(-1)
    return index, target - jnp.take_along_axis(starts, index[:, None], -1)[:, 0]
