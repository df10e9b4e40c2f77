"""The model's own log-probabilities at each new token, for a caller who asks for them."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.decoding.highest import highest

MOST_ALTERNATIVES = 64
USUAL_ALTERNATIVES = 20  # As many as OpenAI's protocol allows.


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before any penalty or temperature.

    `top` maps the ids that were likeliest at its place to theirs, best first.
    """

    token_id: int
    logprob: float
    top: dict[int, float]


class Logprobs(NamedTuple):
    """For each token of each beam, or with the capacity's axis left out, for one step."""

    chosen: Float[Array, "prompts beams *capacity"]
    top_ids: Int[Array, "prompts beams *capacity count"]
    top: Float[Array, "prompts beams *capacity count"]

    @classmethod
    def blank(cls, shape: tuple[int, ...], count: int) -> "Logprobs":
        parts = (
            np.zeros(shape, np.float32),
            np.zeros((*shape, count), np.int32),
            np.zeros((*shape, count), np.float32),
        )
        return cls._make(parts)

    def of_step(
        self,
        log_probabilities: Float[Array, "prompts beams vocab"],
        parents: Int[Array, "prompts candidates"],
        chosen: Int[Array, "prompts candidates"],
    ) -> "Logprobs":
        """What each candidate, which continues the beam that is its parent, adds to these."""
        prompts, beams, vocab = log_probabilities.shape
        best = highest(log_probabilities.reshape(-1, vocab), self.top.shape[-1])
        top, top_ids = (part.reshape(prompts, beams, -1) for part in best)
        line = jnp.arange(prompts)[:, None]
        return Logprobs(log_probabilities[line, parents, chosen], top_ids[line, parents], top[line, parents])


def alternatives_for(wanted: int | None, vocab_size: int) -> int:
    """How many of the likeliest tokens are computed: one of two sizes, so two programs, or none."""
    if wanted is None:
        return 0
    return min(USUAL_ALTERNATIVES if wanted <= USUAL_ALTERNATIVES else MOST_ALTERNATIVES, vocab_size)


def listed(logprobs: Logprobs, ids: list[int], wanted: int) -> list[TokenLogprob]:
    """From the entries of one sequence's new tokens."""
    chosen, top_ids, top = (part.tolist() for part in logprobs)
    return [
        TokenLogprob(token, chosen[place], dict(zip(top_ids[place][:wanted], top[place], strict=False)))
        for place, token in enumerate(ids)
    ]
