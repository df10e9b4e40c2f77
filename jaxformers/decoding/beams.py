"""One step of beam search, with transformers' rules for finishing and stopping."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformers.decoding.highest import highest
from jaxformers.decoding.rules import Rules
from jaxformers.decoding.sampling import may_be_drawn
from jaxformers.decoding.search import Results, Search, appended, check_stops, ruled, step_keys
from jaxformers.decoding.stopping import Spellings
from jaxformers.kernels import logsumexp

# A banned continuation still outranks an empty place among the results, which scores minus infinity.
_BANNED = -1e30

Candidates = tuple[Array, Array, Array]
"""[prompts, count] each, best first: the score, the beam that is continued, and the token."""


def extend_beams(
    search: Search, logits: Float[Array, "prompts beams vocab"], rules: Rules, spellings: Spellings | None
) -> Search:
    _, beams, vocab = logits.shape
    own_scores = logits - logsumexp(logits)[..., None]
    # Enough candidates that `beams` of them go on even if every end token is among the best.
    count = min((1 + rules.end_tokens.shape[1]) * beams, vocab)
    candidates = _drawn if rules.draws.size else _best
    scores, parents, chosen = candidates(search, ruled(search, own_scores, rules), count, rules)

    tokens, logprobs = appended(search, _take(search.tokens, parents), chosen), search.logprobs
    if logprobs is not None:
        logprobs = appended(search, _take(logprobs, parents), logprobs.of_step(own_scores, parents, chosen))
    stop_states, stopped = check_stops(_take(search.stop_states, parents), chosen, rules, spellings)
    lengths = search.lengths + (~search.done).astype(jnp.int32)
    ends = stopped | (lengths >= search.limits)[:, None]

    # A candidate that ends becomes a result only if it would have been one of the beams.
    admitted = ends & (jnp.arange(count) < beams)[None] & ~search.done[:, None]
    # A banned one does only if nothing else is left. Otherwise it would count towards stopping early.
    admitted &= (scores > -jnp.inf) | ends.all(-1, keepdims=True)
    final = jnp.maximum(_per_length(scores, lengths - search.prompt_lengths, rules), _BANNED)
    final = jnp.where(admitted, final, -jnp.inf)
    finished = Results(tokens, jnp.broadcast_to(lengths[:, None], ends.shape), final, stopped, logprobs)
    merged = jax.tree.map(lambda old, new: jnp.concatenate([old, new], 1), search.results, finished)
    best = jax.lax.top_k(merged.scores, beams)[1]

    scores, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
    search = search._replace(
        tokens=_take(tokens, kept),
        ancestry=_take(search.ancestry, _take(parents, kept)),
        scores=scores,
        stop_states=_take(stop_states, kept),
        lengths=lengths,
        logprobs=_take(logprobs, kept),
        results=_take(merged, best),
    )
    return search._replace(done=search.done | ends.all(-1) | _settled(search, rules))


def _best(search: Search, scores: Float[Array, "prompts beams vocab"], count: int, rules: Rules) -> Candidates:
    prompts, beams, vocab = scores.shape
    own_best, own_ids = highest(scores.reshape(-1, vocab), count)
    totals = _starts(search, scores, rules)[..., None] + own_best.reshape(prompts, beams, count)
    totals, picks = jax.lax.top_k(totals.reshape(prompts, -1), count)
    return totals, picks // count, _take(own_ids.reshape(prompts, -1), picks)


def _drawn(search: Search, scores: Float[Array, "prompts beams vocab"], count: int, rules: Rules) -> Candidates:
    """Drawn without replacement from all the beams' continuations, by the Gumbel trick."""
    prompts, beams, vocab = scores.shape
    by_beam = jax.tree.map(lambda x: jnp.repeat(x, beams, 0), rules)
    allowed = may_be_drawn(scores.reshape(-1, vocab), count // beams, by_beam).reshape(scores.shape)
    scores = jnp.where(allowed, scores / rules.temperature[:, None, None], -jnp.inf)
    totals = (_starts(search, scores, rules)[..., None] + scores).reshape(prompts, -1)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (beams * vocab,), jnp.float32))(step_keys(search))
    picks = jax.lax.top_k(totals + noise, count)[1]
    totals, order = jax.lax.top_k(_take(totals, picks), count)
    return totals, _take(picks, order) // vocab, _take(picks, order) % vocab


def _starts(search: Search, scores: Float[Array, "prompts beams vocab"], rules: Rules) -> Float[Array, "prompts beams"]:
    """What each beam's scores are added to."""

    def renormalized() -> Array:
        return search.scores - jnp.where(rules.renormalizes[:, None], jnp.maximum(logsumexp(scores), _BANNED), 0)

    return jax.lax.cond(rules.renormalizes.any(), renormalized, lambda: search.scores)


def _settled(search: Search, rules: Rules) -> Bool[Array, " prompts"]:
    """Whether a prompt has all its results, and `early_stopping` sees no hope of a better one."""
    hopes_for_length = rules.never_stop_early & (rules.length_penalty > 0)
    length = jnp.where(hopes_for_length, search.limits, search.lengths) - search.prompt_lengths
    worst = search.results.scores[:, -1]
    return (worst > -jnp.inf) & (rules.stop_when_full | (_per_length(search.scores, length, rules)[:, 0] <= worst))


def _per_length(scores: Array, new_tokens: Array, rules: Rules) -> Array:
    return scores / new_tokens.astype(jnp.float32)[:, None] ** rules.length_penalty[:, None]


def _take(arrays: Any, picks: Array) -> Any:
    """For each prompt, the entries `picks` of its own part of each array."""
    return jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], picks], arrays)
