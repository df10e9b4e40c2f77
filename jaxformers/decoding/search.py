"""The state of a batch of prompts, and how greedy search and sampling add one token to it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxformers.decoding.highest import highest
from jaxformers.decoding.logprobs import Logprobs
from jaxformers.decoding.rules import Rules, apply_rules
from jaxformers.decoding.sampling import sample
from jaxformers.decoding.stopping import STOPPED, Spellings, next_stop_states
from jaxformers.kernels import logsumexp


class Results(NamedTuple):
    """Each prompt's best sequences so far, best first."""

    tokens: Int[Array, "prompts beams capacity"]
    lengths: Int[Array, "prompts beams"]
    scores: Float[Array, "prompts beams"]
    stopped: Bool[Array, "prompts beams"]
    """Ended by an end token or a stop string, rather than by length."""
    logprobs: Logprobs | None


class Search(NamedTuple):
    """Greedy search and sampling have one beam. Lengths count the prompt."""

    tokens: Int[Array, "prompts beams capacity"]
    ancestry: Int[Array, "prompts beams capacity"]
    """Which beam stored each token's key and value, so that beams can fork without copying the cache."""
    scores: Float[Array, "prompts beams"]
    stop_states: Int[Array, "prompts beams"]
    lengths: Int[Array, " prompts"]
    prompt_lengths: Int[Array, " prompts"]
    limits: Int[Array, " prompts"]
    done: Bool[Array, " prompts"]
    """Also true of a line that holds no prompt."""
    just_read: Bool[Array, " prompts"]
    """Whether the newest token is in the cache already, as a prompt's last one is. Its state is then `last_hidden`."""
    last_hidden: Float[Array, "prompts width"]
    streams: UInt32[Array, "prompts 4"]
    """What a row's random numbers depend on: the seed's two halves, the prompt's index and the sample's."""
    logprobs: Logprobs | None
    """Of the beams that go on. With one beam, the results have them."""
    results: Results

    @property
    def new_tokens(self) -> Int[Array, " prompts"]:
        return self.lengths - self.prompt_lengths


def ruled(search: Search, scores: Float[Array, "prompts beams vocab"], rules: Rules) -> Array:
    over_beams = jax.vmap(apply_rules, (0, 0, None, None, None, None))
    over_prompts = jax.vmap(over_beams, (0, 0, 0, 0, 0, 0))
    return over_prompts(scores, search.tokens, search.lengths, search.new_tokens, search.limits, rules)


def appended(search: Search, held: Any, added: Any) -> Any:
    """Arrays of [prompts, beams, capacity, ...], with [prompts, beams, ...] put at each unfinished prompt's end."""
    lines = jnp.arange(len(search.lengths))
    ends = jnp.where(search.done, search.tokens.shape[-1], search.lengths)
    return jax.tree.map(lambda old, new: old.at[lines, :, ends].set(new, mode="drop"), held, added)


def check_stops(states: Array, chosen: Array, rules: Rules, spellings: Spellings | None) -> tuple[Array, Array]:
    """The stop strings' states after `chosen`, and whether each sequence ends there."""
    if spellings is not None:
        states = jax.vmap(next_stop_states, (0, None, 0, 0))(rules.stop_transitions, spellings, states, chosen)
    return states, (states == STOPPED) | (chosen[..., None] == rules.end_tokens[:, None]).any(-1)


def extend_single(
    search: Search, logits: Float[Array, "prompts 1 vocab"], rules: Rules, spellings: Spellings | None
) -> Search:
    scores = ruled(search, logits, rules)[:, 0]
    chosen = highest(scores, 1)[1]
    if rules.draws.size:
        uniform = jax.vmap(functools.partial(jax.random.uniform, dtype=jnp.float32))(step_keys(search))
        chosen = jnp.where(rules.draws, sample(scores, uniform, rules)[:, None], chosen)
    total = logsumexp(logits)
    log_probability = jnp.take_along_axis(logits[:, 0], chosen, -1) - total
    stop_states, stopped = check_stops(search.stop_states, chosen, rules, spellings)

    logprobs = search.results.logprobs
    if (held := logprobs) is not None:
        added = jax.lax.cond(
            rules.reports_logprobs.any(),
            lambda: held.of_step(logits - total[..., None], jnp.zeros_like(chosen), chosen),
            lambda: jax.tree.map(lambda x: x[:, :, 0], held),
        )
        logprobs = appended(search, held, added)

    active = ~search.done
    lengths = search.lengths + active.astype(jnp.int32)
    results = Results(
        tokens=appended(search, search.tokens, chosen),
        lengths=lengths[:, None],
        scores=search.scores + jnp.where(active[:, None], log_probability, 0),
        stopped=search.results.stopped | (stopped & active[:, None]),
        logprobs=logprobs,
    )
    return search._replace(
        tokens=results.tokens,
        scores=results.scores,
        stop_states=stop_states,
        lengths=lengths,
        done=search.done | stopped[:, 0] | (lengths >= search.limits),
        results=results,
    )


def step_keys(search: Search) -> Array:
    """Each prompt's random key for its next token."""

    def key_for(stream: UInt32[Array, "4"], step: Int[Array, ""]) -> Array:
        key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
        for part in (stream[2], stream[3], step):
            key = jax.random.fold_in(key, part)
        return key

    return jax.vmap(key_for)(search.streams, search.new_tokens)
