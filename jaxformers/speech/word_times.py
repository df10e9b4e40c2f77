"""When each word was said, from where some heads of the decoder look as they read it."""

import unicodedata
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.batching.packing import Packed
from jaxformers.decoding.requests import Features
from jaxformers.errors import CheckpointError
from jaxformers.layers.context import Watch
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import last_stack, run
from jaxformers.models.model import Model
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.speech.settings import Settings

_WITHOUT_SPACES = ("ja", "lo", "my", "th", "yue", "zh")
_LONGEST_USUAL_WORD = 35  # In ticks.


class WordTimer:
    def __init__(self, model: Model, flat: FlatModel, settings: Settings) -> None:
        steps = last_stack(model)[1].spec.steps
        every = [(layer, head) for layer, block in enumerate(steps) for head in range(block.mixer.heads)]
        self._heads = settings.alignment_heads or tuple(one for one in every if one[0] >= len(steps) // 2)
        if not set(self._heads) <= set(every):
            raise CheckpointError("This model's alignment_heads name a head that it lacks, so words cannot be timed.")
        self._model, self._flat, self._settings = model, flat, settings

    def words(
        self, features: Features, ticks: int, opening: list[int], phrases: list[list[int]], language: str | None
    ) -> list[list[tuple[int, int, str]]]:
        """For each phrase, its words with their first and last tick. The sound fills so many `ticks`."""
        settings, first = self._settings, 0
        prompt = [settings.start, *opening, settings.no_timestamps]
        ids = [*prompt, *(token for phrase in phrases for token in phrase)]
        # A token's row is the one that predicts it, and the last row is the end token's.
        starts = path_starts(-self._attention(features, ids, ticks)[len(prompt) - 1 :]).tolist()
        timed = []
        for phrase in phrases:
            words = _words([settings.spelt([token]) for token in phrase], language not in _WITHOUT_SPACES)
            timed.append([(starts[first + begin], starts[first + end], text) for begin, end, text in words])
            first += len(phrase)
        return _without_pauses(timed)

    def _attention(self, features: Features, ids: list[int], ticks: int) -> Float[np.ndarray, "tokens ticks"]:
        from scipy.ndimage import median_filter  # Slow to import.

        model, spec = self._model, self._model.backbone.spec.media
        assert spec is not None
        padded = np.zeros((1, min(-(-len(ids) // 128) * 128, model.config.max_length)), np.int32)
        padded[0, : len(ids)] = ids
        scores = _scores(self._flat, Packed.of_media(spec, features.values[None]), padded, heads=self._heads)
        scores = np.asarray(scores)[:, : len(ids), :ticks]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        weights = (weights - weights.mean(1, keepdims=True)) / np.maximum(weights.std(1, keepdims=True), 1e-30)
        return median_filter(weights, (1, 1, self._settings.median_width), mode="mirror").mean(0)


@Program
def _scores(
    flat: FlatModel, source: Packed, ids: Int[Array, "1 length"], *, heads: tuple[tuple[int, int], ...]
) -> Float[Array, "heads length ticks"]:
    places = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    watches = {layer: Watch() for layer, _ in heads}
    hooks = {f"decoder.blocks.{layer}.cross_attention.scores": watch for layer, watch in watches.items()}
    run(flat.model, Tokens(ids, places, jnp.zeros_like(ids), places, 1), source=source.tokens(), hooks=hooks)
    return jnp.stack([watches[layer].value[0, head] for layer, head in heads])


def path_starts(costs: Float[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    """Dynamic time warping: where the cheapest path from corner to corner enters each row."""
    rows, columns = costs.shape
    places, entries, are_diagonal = np.arange(columns), [], []
    totals = np.concatenate([[0.0], np.full(columns, np.inf)])  # Shifted by one, for the way in from the corner.
    for own in costs.astype(np.float64):
        sums = np.cumsum(own)
        entering = np.minimum(totals[:-1], totals[1:]) - (sums - own)
        least = np.minimum.accumulate(entering)
        entries.append(np.maximum.accumulate(np.where(entering == least, places, 0)))
        are_diagonal.append(totals[:-1] < totals[1:])
        totals = np.concatenate([[np.inf], least + sums])
    starts, column = np.zeros(rows, int), columns - 1
    for row in reversed(range(rows)):
        starts[row] = entries[row][column]
        column = starts[row] - are_diagonal[row][starts[row]]
    return starts


def _words(spellings: Sequence[bytes], has_spaces: bool) -> list[tuple[int, int, str]]:
    """Each with its first token, and the one after its last spoken one: punctuation takes no time."""
    words: list[tuple[int, int, str]] = []
    begin = 0
    for end in range(1, len(spellings) + 1):
        if end < len(spellings) and spellings[end][:1] and spellings[end][0] & 0xC0 == 0x80:
            continue  # A character goes on in the next token.
        text = b"".join(spellings[begin:end]).decode(errors="replace")
        is_spoken = any(unicodedata.category(character)[0] not in "PZC" for character in text)
        if words and not text[:1].isspace() and (has_spaces or not is_spoken):
            words[-1] = (words[-1][0], end if is_spoken else words[-1][1], words[-1][2] + text)
        else:
            words.append((begin, end, text))
        begin = end
    return [(begin, end, text.strip()) for begin, end, text in words if text.strip()]


def _without_pauses(phrases: list[list[tuple[int, int, str]]]) -> list[list[tuple[int, int, str]]]:
    """The path gives a pause to the word beside it. So a phrase's first and last word are kept to a likely length."""
    lengths = [end - start for words in phrases for start, end, _ in words if end > start]
    longest = int(2 * min(float(np.median(lengths or [0])), _LONGEST_USUAL_WORD))
    for words in filter(None, phrases):
        start, end, text = words[0]
        words[0] = (max(start, end - longest), end, text)
        start, end, text = words[-1]
        words[-1] = (start, min(end, start + 2 * longest), text)
    return phrases
