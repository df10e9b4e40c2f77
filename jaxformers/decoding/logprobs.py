"""The model's own log-probabilities at each new token, for a caller who asks for them."""

from dataclasses import dataclass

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


def alternatives_for(wanted: int | None, vocab_size: int) -> int:
    """How many of the likeliest tokens are computed: one of two sizes, so two programs, or none."""
    if wanted is None:
        return 0
    return min(USUAL_ALTERNATIVES if wanted <= USUAL_ALTERNATIVES else MOST_ALTERNATIVES, vocab_size)
