"""The log-probability of given text."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.batching.running import FlatModel
from jaxformers.kernels import logsumexp
from jaxformers.models.forward import run, word_logits

# Logits exist for this many tokens at a time: all of CTRL's for one line would take half a gigabyte.
_TOKENS_AT_ONCE = 128


@jax.jit
def next_token_scores(flat: FlatModel, packed: Packed) -> Float[Array, "lines length"]:
    """At each token, the log-probability of the next one. A row's last entry means nothing."""
    model = flat.model
    hidden = run(model, packed.tokens()).hidden

    def score(pair: tuple[Array, Array]) -> Array:
        logits = word_logits(model, pair[0])
        return logits[pair[1]] - logsumexp(logits)

    pairs = (hidden.reshape(packed.ids.size, -1), jnp.roll(packed.ids.ravel(), -1))
    return jax.lax.map(score, pairs, batch_size=_TOKENS_AT_ONCE).reshape(packed.ids.shape)


def sliding_windows(count: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, fresh): each window scores its last `fresh` tokens, so all but the first are scored once."""
    start, scored = 0, 1
    while scored < count:
        end = min(start + window, count)
        yield start, end, end - scored
        start, scored = start + stride, end
