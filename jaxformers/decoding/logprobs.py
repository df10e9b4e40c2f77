"""The model's own log-probabilities at each new token, for a caller who asks for them."""

from dataclasses import dataclass

MOST_ALTERNATIVES = 64


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before any penalty or temperature.

    `top` maps the ids that were likeliest at its place to theirs, best first.
    """

    token_id: int
    logprob: float
    top: dict[int, float]
