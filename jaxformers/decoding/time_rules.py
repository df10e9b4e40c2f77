"""The rules for Whisper's times: each phrase lies between two, and they rise.

They act on a step's logits on the device, so that a loop of steps need not stop for them.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxformers.decoding.scheduler import LogitRow

# Where a text stands. A phrase is opened by a time, and reopened if another has closed before it.
_UNRULED, _START, _OPENED, _REOPENED, _WORDS, _CLOSED = range(6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TimeTokens:
    """A vocabulary that has words, then the end token, then control tokens, and last the times."""

    suppressed: Bool[Array, " vocab"]
    end: int = dataclasses.field(metadata={"static": True})
    first_time: int = dataclasses.field(metadata={"static": True})
    latest_start: int = dataclasses.field(metadata={"static": True})


class TimeRules(NamedTuple):
    tokens: TimeTokens
    states: Int[Array, "rows 3"]
    """Each row's phase, its last time, and the time before which a phrase that has begun must be written."""


def time_rules(tokens: TimeTokens, owners: list[LogitRow | None]) -> TimeRules:
    states: Any = np.zeros((len(owners), 3), np.int32)
    for row, owner in enumerate(owners):
        if owner is None or (until := owner[0].request.job.whole_until) is None:
            continue
        text = owner[0].sequence.tokens[len(owner[0].request.prompt) :]
        are_times = [token >= tokens.first_time for token in text[-2:]]
        phase = {(): _START, (True,): _OPENED, (True, True): _REOPENED, (False, True): _CLOSED}.get(
            tuple(are_times), _WORDS
        )
        states[row] = phase, next((token for token in reversed(text) if token >= tokens.first_time), 0), until
    return TimeRules(tokens, states)


def after(rules: TimeRules, chosen: Int[Array, " rows"]) -> TimeRules:
    phase, last, until = rules.states.T
    is_time = chosen >= rules.tokens.first_time
    opens = jnp.where(phase == _START, _OPENED, _REOPENED)
    following = jnp.where(is_time, jnp.where(phase == _WORDS, _CLOSED, opens), _WORDS)
    states = [jnp.where(phase == _UNRULED, phase, following), jnp.where(is_time, chosen, last), until]
    return rules._replace(states=jnp.stack(states, 1))


def ruled(logits: Float[Array, "rows vocab"], rules: TimeRules) -> Float[Array, "rows vocab"]:
    tokens, (phase, last, until) = rules.tokens, rules.states.T[..., None]
    first, ids = tokens.first_time, jnp.arange(logits.shape[1], dtype=jnp.int32)[None]
    is_open = (phase == _OPENED) | (phase == _REOPENED)
    may_end = (phase != _START) & ~((phase == _REOPENED) & (last < until))
    earliest = jnp.where(is_open, logits.shape[1], jnp.maximum(last + (phase == _WORDS).astype(jnp.int32), first))
    latest = jnp.where(phase == _START, tokens.latest_start, logits.shape[1])
    allowed = (ids < tokens.end) & (is_open | (phase == _WORDS)) | (ids == tokens.end) & may_end
    allowed |= (ids >= earliest) & (ids <= latest)
    scores = jnp.where(allowed & ~tokens.suppressed[None], logits, -jnp.inf)
    # Any one time may be unlikely, though some time is due.
    is_due = jax.nn.logsumexp(scores[:, first:], 1, keepdims=True) > scores[:, :first].max(1, keepdims=True)
    return jnp.where(phase == _UNRULED, logits, jnp.where(is_due & (ids < first), -jnp.inf, scores))
