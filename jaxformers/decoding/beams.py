"""One step of beam search, with transformers' rules for finishing and stopping."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxformers.decoding.rules import Rules
from jaxformers.decoding.search import Results, Search, appended, check_stops, ruled
from jaxformers.kernels import logsumexp

# A banned continuation still outranks an empty place among the results, which scores minus infinity.
_BANNED = -1e30


def extend_beams(search: Search, logits: Float[Array, "prompts beams vocab"], rules: Rules) -> Search:
    prompts, beams, vocab = logits.shape
    log_probabilities = ruled(search, logits - logsumexp(logits)[..., None], rules)

    # Enough candidates that `beams` of them go on even if every end token is among the best.
    count = min((1 + len(rules.end_tokens)) * beams, vocab)
    own_best, own_ids = jax.lax.top_k(log_probabilities.reshape(-1, vocab), count)
    totals = search.scores[..., None] + own_best.reshape(prompts, beams, count)
    scores, picks = jax.lax.top_k(totals.reshape(prompts, -1), count)
    parents, chosen = picks // count, _take(own_ids.reshape(prompts, -1), picks)
    tokens = appended(search, _take(search.tokens, parents), chosen)
    stop_states, stopped = check_stops(_take(search.stop_states, parents), chosen, rules)
    lengths = search.lengths + (~search.done).astype(jnp.int32)
    ends = stopped | (lengths >= search.limits)[:, None]

    # A candidate that ends becomes a result only if it would have been one of the beams.
    admitted = ends & (jnp.arange(count) < beams)[None] & ~search.done[:, None]
    final = jnp.maximum(_per_length(scores, lengths - search.prompt_lengths, rules), _BANNED)
    finished = Results(
        tokens, jnp.broadcast_to(lengths[:, None], ends.shape), jnp.where(admitted, final, -jnp.inf), stopped
    )
    merged = jax.tree.map(lambda old, new: jnp.concatenate([old, new], 1), search.results, finished)
    best = jax.lax.top_k(merged.scores, beams)[1]

    scores, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
    search = search._replace(
        tokens=_take(tokens, kept),
        ancestry=_take(search.ancestry, _take(parents, kept)),
        scores=scores,
        stop_states=_take(stop_states, kept),
        lengths=lengths,
        results=jax.tree.map(lambda x: _take(x, best), merged),
    )
    return search._replace(done=search.done | ends.all(-1) | _settled(search, rules))


def _settled(search: Search, rules: Rules) -> Bool[Array, " prompts"]:
    """Whether a prompt has all its results, and `early_stopping` sees no hope of a better one."""
    hopes_for_length = rules.never_stop_early & (rules.length_penalty > 0)
    length = jnp.where(hopes_for_length, search.limits, search.lengths) - search.prompt_lengths
    worst = search.results.scores[:, -1]
    return (worst > -jnp.inf) & (rules.stop_when_full | (_per_length(search.scores, length, rules)[:, 0] <= worst))


def _per_length(scores: Array, new_tokens: Array, rules: Rules) -> Array:
    return scores / new_tokens.astype(jnp.float32)[:, None] ** rules.length_penalty


def _take(x: Array, picks: Array) -> Array:
    """For each prompt, the entries `picks` of its own part of `x`."""
    return x[jnp.arange(len(x))[:, None], picks]
