"""The log-probability of given text."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed, pack_pairs
from jaxformers.batching.rows import Rows
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.kernels import logsumexp
from jaxformers.kernels.highest import highest
from jaxformers.models.config import Config
from jaxformers.models.forward import run, word_logits
from jaxformers.models.model import Model
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel

# Logits exist for this many tokens at a time: all of CTRL's for one line would take half a gigabyte.
_TOKENS_AT_ONCE = 128


@Program
def next_token_scores(flat: FlatModel, packed: Packed, *, alternatives: int) -> Float[Array, "lines length entries"]:
    """At each token, the entries of `_scores_of` for the next one. Those of a row's last token mean nothing."""
    model = flat.model
    return _scores_of(model, run(model, packed.tokens()).hidden, jnp.roll(packed.ids, -1), alternatives)


def target_scores(
    flat: FlatModel, config: Config, sources: Rows, targets: Rows, alternatives: int
) -> list[Float[np.ndarray, "length entries"]]:
    """An encoder-decoder's log-probability of each token of each target."""
    found: list[Any] = [None] * len(targets.lengths)
    for source, target in pack_pairs(sources, targets, config.max_length):
        scores = np.asarray(_target_scores(flat, source.packed, target.packed, alternatives=alternatives))[0]
        for member, start in zip(target.members, target.starts, strict=True):
            found[member] = scores[start : start + targets.lengths[member]]
    return found


@Program
def _target_scores(
    flat: FlatModel, source: Packed, target: Packed, *, alternatives: int
) -> Float[Array, "lines length entries"]:
    model = flat.model
    given = target.tokens().shifted(model.config.decoder_start_token_id or 0)
    return _scores_of(model, run(model, given, source=source.tokens()).hidden, target.ids, alternatives)


def _scores_of(
    model: Model, hidden: Float[Array, "lines length width"], ids: Array, alternatives: int
) -> Float[Array, "lines length entries"]:
    """Each id's log-probability. With `alternatives`, then the id itself, the likeliest ids, and their scores.

    A float32 holds any id exactly.
    """

    def score(pair: tuple[Array, Array]) -> Array:
        logits, token = word_logits(model, pair[0]), pair[1][None]
        total = logsumexp(logits)
        if not alternatives:
            return logits[token] - total
        (top,), (top_ids,) = highest(logits[None], alternatives)
        all_ids = jnp.concatenate([token, top_ids]).astype(jnp.float32)
        return jnp.concatenate([logits[token] - total, all_ids, top - total])

    pairs = (hidden.reshape(ids.size, -1), ids.ravel())
    return jax.lax.map(score, pairs, batch_size=_TOKENS_AT_ONCE).reshape(*ids.shape, -1)


def unpacked(entries: Float[np.ndarray, "length entries"], wanted: int | None) -> np.ndarray | list[TokenLogprob]:
    """One row's log-probabilities: alone, or each with the `wanted` likeliest tokens."""
    if wanted is None:
        return entries[:, 0]
    top_ids, top = np.split(entries[:, 2:], 2, axis=1)
    return [
        TokenLogprob(int(token), logprob, dict(zip(map(int, ids[:wanted]), rivals, strict=False)))
        for (logprob, token), ids, rivals in zip(entries[:, :2].tolist(), top_ids.tolist(), top.tolist(), strict=True)
    ]


def sliding_windows(count: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, fresh): each window scores its last `fresh` tokens, so all but the first are scored once."""
    start, scored = 0, 1
    while scored < count:
        end = min(start + window, count)
        yield start, end, end - scored
        start, scored = start + stride, end
