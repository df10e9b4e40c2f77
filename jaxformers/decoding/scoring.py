"""The log-probability of given text."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed, pack_pairs
from jaxformers.batching.rows import Rows
from jaxformers.batching.running import FlatModel
from jaxformers.kernels import logsumexp
from jaxformers.models.config import Config
from jaxformers.models.forward import run, word_logits
from jaxformers.models.model import Model

# Logits exist for this many tokens at a time: all of CTRL's for one line would take half a gigabyte.
_TOKENS_AT_ONCE = 128


@jax.jit
def next_token_scores(flat: FlatModel, packed: Packed) -> Float[Array, "lines length"]:
    """At each token, the log-probability of the next one. A row's last entry means nothing."""
    model = flat.model
    return _scores_of(model, run(model, packed.tokens()).hidden, jnp.roll(packed.ids, -1))


def target_scores(flat: FlatModel, config: Config, sources: Rows, targets: Rows) -> list[Float[np.ndarray, " length"]]:
    """An encoder-decoder's log-probability of each token of each target."""
    found: list[Any] = [None] * len(targets.lengths)
    for source, target in pack_pairs(sources, targets, config.max_length):
        scores = np.asarray(_target_scores(flat, source.packed, target.packed)).ravel()
        for member, start in zip(target.members, target.starts, strict=True):
            found[member] = scores[start : start + targets.lengths[member]]
    return found


@jax.jit
def _target_scores(flat: FlatModel, source: Packed, target: Packed) -> Float[Array, "lines length"]:
    model = flat.model
    given = target.tokens().shifted(model.config.decoder_start_token_id or 0)
    return _scores_of(model, run(model, given, source=source.tokens()).hidden, target.ids)


def _scores_of(model: Model, hidden: Float[Array, "lines length width"], ids: Array) -> Float[Array, "lines length"]:
    def score(pair: tuple[Array, Array]) -> Array:
        logits = word_logits(model, pair[0])
        return logits[pair[1]] - logsumexp(logits)

    pairs = (hidden.reshape(ids.size, -1), ids.ravel())
    return jax.lax.map(score, pairs, batch_size=_TOKENS_AT_ONCE).reshape(ids.shape)


def sliding_windows(count: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, fresh): each window scores its last `fresh` tokens, so all but the first are scored once."""
    start, scored = 0, 1
    while scored < count:
        end = min(start + window, count)
        yield start, end, end - scored
        start, scored = start + stride, end
