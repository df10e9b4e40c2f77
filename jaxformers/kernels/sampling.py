"""Choosing tokens from logits. Every option is data, and the vocabulary is never sorted."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.highest import highest
from jaxformers.kernels.reductions import logsumexp

_FEW, _BLOCK = 8, 256
SHORTLIST = 64
"""So many candidates cover the usual `top_k`, and up to 32 beams."""


class Settings(NamedTuple):
    """A row's numbers, in the order of kernels.h. They come as one float32 array, with these as its last axis."""

    candidates: Any = 0
    """How many of the best are wanted: none for padding, and the shortlist for a draw with a `top_k` within it."""
    alternatives: Any = 0
    """How many of the likeliest under the model are."""
    normalizes: Any = 0
    """Whether scores start as log-probabilities, as for beams."""
    renormalizes: Any = 0
    is_forced: Any = 0
    """Whether the changed ids score 0, and no other is allowed."""
    repetition_penalty: Any = 1
    presence_penalty: Any = 0
    frequency_penalty: Any = 0
    draws: Any = 0
    uniform: Any = 0
    temperature: Any = 1
    top_k: Any = 2**30
    top_p: Any = 1
    min_p: Any = 0


@functools.partial(jax.jit, static_argnames=("count", "implementation"))
def sample(
    logits: Float[Array, "rows vocab"],
    scores: Float[Array, "rows vocab"] | None,
    changes: Float[Array, "rows 4 room"],
    settings: Float[Array, "rows settings"],
    allowed: UInt32[Array, "rows words"] | None = None,
    count: int = SHORTLIST,
    implementation: Implementation | None = None,
) -> tuple[Int[Array, "rows 2 count"], Float[Array, "rows 3 count"]]:
    """Choose by the logits, or by `scores` that the host has made of them, once they have had their `changes`.

    Those list distinct ids, and then -1. Each comes with a bias, whether it takes the repetition penalty, and how often
    it was generated. The result's ids are the candidates, with the drawn token or else the best one first, and the
    alternatives. Its values are the candidates' scores, their log-probabilities, and those of the alternatives.
    Entries past those that a row asked for mean nothing. `allowed` has a bit for each token that a grammar allows.
    """
    reference, native = (functools.partial(run, count=count) for run in (_reference, calls.sample))
    return dispatch(implementation, reference, logits, scores, changes, settings, allowed, native=native)


def masked(scores: Any, allowed: Any, xp: Any = jnp) -> Any:
    """Minus infinity for each token whose bit is not set, counting from a word's lowest."""
    is_set = (allowed[..., None] >> xp.arange(32, dtype=xp.uint32)[None, None]) & 1 > 0
    return xp.where(is_set.reshape(len(allowed), -1)[:, : scores.shape[1]], scores, -xp.inf)


def all_allowed(rows: int, vocab: int) -> UInt32[np.ndarray, "rows words"]:
    return np.full((rows, -(-vocab // 32)), 2**32 - 1, np.uint32)


def changed(scores: Any, bias: Any, is_seen: Any, times: Any, settings: Settings, xp: Any = jnp) -> Any:
    """In transformers' order. `xp` is NumPy for a row with more changes than the program has room for."""
    scores = scores + bias
    penalty = xp.where(is_seen > 0, settings.repetition_penalty, 1)
    scores = xp.where(scores < 0, scores * penalty, scores / penalty)
    return scores - xp.where(times > 0, settings.presence_penalty + settings.frequency_penalty * times, 0)


def _reference(
    logits: Array, scores: Array | None, changes: Array, numbers: Array, allowed: Array | None, *, count: int
) -> tuple[Array, Array]:
    settings, columns, (rows, vocab) = Settings(*numbers.T), Settings(*numbers.T[..., None]), logits.shape
    total = logsumexp(logits)[:, None]
    scores = (logits if scores is None else scores) - jnp.where(columns.normalizes > 0, total, 0)
    scores = scores if allowed is None else masked(scores, allowed)
    listed, is_forced = changes[:, 0].astype(jnp.int32), columns.is_forced > 0  # A float32 holds any id exactly.
    new = changed(
        jnp.take_along_axis(scores, listed, 1, mode="clip"), changes[:, 1], changes[:, 2], changes[:, 3], columns
    )
    places = jnp.where(is_forced, -jnp.inf, scores).at[jnp.arange(rows, dtype=jnp.int32)[:, None], listed]
    ruled = places.set(jnp.where(is_forced, 0, new), mode="drop", wrap_negative_indices=False)

    def best(scores: Array, size: int) -> tuple[Array, ...]:
        return tuple(jnp.pad(x, ((0, 0), (0, count - x.shape[1]))) for x in highest(scores, min(size, vocab)))

    wanted = settings.candidates.max()
    searches = [functools.partial(best, ruled, size) for size in (1, _FEW, count)]
    values, ids = jax.lax.switch((wanted > 1).astype(jnp.int32) + (wanted > _FEW).astype(jnp.int32), searches)
    values -= jax.lax.cond(
        settings.renormalizes.any(),
        lambda: jnp.where(settings.renormalizes > 0, jnp.maximum(logsumexp(ruled), -1e30), 0),
        lambda: jnp.zeros(rows, jnp.float32),
    )[:, None]
    first = jax.lax.cond(settings.draws.any(), lambda: _drawn(ruled, values, ids, settings), lambda: ids[:, 0])
    top, top_ids = jax.lax.cond(settings.alternatives.any(), lambda: best(logits, count), lambda: (values, ids))
    ids = ids.at[:, 0].set(first)
    logprobs = jnp.take_along_axis(logits, ids, 1, mode="clip") - total
    return jnp.stack([ids, top_ids], 1), jnp.stack([values, logprobs, top - total], 1)


def _drawn(scores: Array, best: Array, best_ids: Array, settings: Settings) -> Int[Array, " rows"]:
    """The two ways make different tokens of one number, so a row's way must not depend on its neighbours."""
    draws = settings.draws > 0
    is_short = (settings.top_k <= SHORTLIST) & (scores.shape[-1] > SHORTLIST)
    places = _draw(_filtered_weights(best[:, :SHORTLIST], settings), settings.uniform)
    from_all = jax.lax.cond(
        (draws & ~is_short).any(),
        lambda: _draw(_filtered_weights(scores, settings), settings.uniform),
        lambda: jnp.zeros_like(places),
    )
    drawn = jnp.where(is_short, jnp.take_along_axis(best_ids, places[:, None], 1, mode="clip")[:, 0], from_all)
    return jnp.where(draws, drawn, best_ids[:, 0])


@jax.jit
def may_be_drawn(scores: Float[Array, " vocab"], numbers: Float[Array, " settings"]) -> Bool[Array, " vocab"]:
    return _filtered_weights(scores[None], Settings(*numbers[:, None]))[0] > 0


def _filtered_weights(scores: Float[Array, "rows count"], settings: Settings) -> Float[Array, "rows count"]:
    """Unnormalised probabilities, zero outside the top k, then outside the nucleus, then below `min_p`."""
    below_best = scores - scores.max(-1, keepdims=True)
    weights = jnp.exp(below_best / jnp.maximum(settings.temperature[:, None], jnp.finfo(jnp.float32).tiny))
    has_top_k = (settings.top_k > 0) & (settings.top_k < scores.shape[-1])
    weights = _keep_largest(weights, jnp.ones_like(weights), settings.top_k, has_top_k)
    weights = _keep_largest(weights, weights, settings.top_p * weights.sum(-1), settings.top_p < 1)
    return jnp.where(weights >= settings.min_p[:, None], weights, 0)  # The best has a weight of 1.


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
    # Without the barrier, jaxlib 0.10 fuses this sum with the total into a kernel that it cannot compile for a card.
    starts = jnp.cumsum(jax.lax.optimization_barrier(jnp.pad(weights, ((0, 0), (1, 0)))[:, :-1]), -1)
    reached = (starts <= target[:, None]) & (weights > 0)
    index = jnp.where(reached, jnp.arange(weights.shape[-1], dtype=jnp.int32)[None], 0).max(-1)
    return index, target - jnp.take_along_axis(starts, index[:, None], -1)[:, 0]
