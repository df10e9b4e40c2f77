"""Rules that change the scores of the next token.

Every option is an array with an entry for each line, so lines with different options share a batch, and a new value
never compiles a new program. A usual rule that is off costs next to nothing. The others have empty arrays, and are left
out of the program, until some line uses them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxformers.decoding.options import Options
from jaxformers.decoding.stopping import stop_transitions
from jaxformers.kernels import indexed_fill, penalize_previous_tokens

NO_TOKEN = -1


class Rules(NamedTuple):
    """One line's. In a batch, each array has the lines as a first axis."""

    temperature: Float[Array, ""]
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]
    min_p: Float[Array, ""]
    repetition_penalty: Float[Array, ""]
    ngram_size: Int[Array, ""]
    min_new_tokens: Int[Array, ""]
    min_length: Int[Array, ""]
    renormalizes: Bool[Array, ""]
    length_penalty: Float[Array, ""]
    stop_when_full: Bool[Array, ""]
    never_stop_early: Bool[Array, ""]
    reports_logprobs: Bool[Array, ""]
    end_tokens: Int[Array, " ends"]
    banned_tokens: Int[Array, " banned"]
    banned_words: Int[Array, "words longest"]
    """Each word backwards: its last token, then the tokens that must come before it."""
    draws: Bool[Array, " one"]
    biased_words: Int[Array, "biased longest"]
    biases: Float[Array, " biased"]
    penalties: Float[Array, " two"]
    """For presence, and for frequency."""
    forced: Int[Array, " forced"]
    """The second token, and then those that may come last."""
    stop_transitions: Int[Array, "states 256"]


def make_rules(options: Options) -> Rules:
    # As in transformers, bad_words_ids cannot ban an end token.
    words = [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in options.eos_token_id]
    banned = [*options.suppress_tokens, *(word[0] for word in words if len(word) == 1)]
    biases = dict(options.sequence_bias)
    penalties = [options.presence_penalty, options.frequency_penalty]
    second = NO_TOKEN if options.forced_bos_token_id is None else options.forced_bos_token_id
    forces = second != NO_TOKEN or options.forced_eos_token_id
    rules: dict[str, Any] = {
        "temperature": np.float32(options.temperature),
        "top_k": np.int32(options.top_k or 2**30),
        "top_p": np.float32(options.top_p),
        "min_p": np.float32(options.min_p),
        "repetition_penalty": np.float32(options.repetition_penalty),
        "ngram_size": np.int32(options.no_repeat_ngram_size),
        "min_new_tokens": np.int32(options.min_new_tokens),
        "min_length": np.int32(options.min_length),
        "renormalizes": np.bool_(options.renormalize_logits),
        "length_penalty": np.float32(options.length_penalty),
        "stop_when_full": np.bool_(options.early_stopping not in (False, "never")),
        "never_stop_early": np.bool_(options.early_stopping == "never"),
        "reports_logprobs": np.bool_(options.logprobs is not None),
        "end_tokens": np.array(options.eos_token_id or [NO_TOKEN], np.int32),
        "banned_tokens": np.array(_padded(banned), np.int32),
        "banned_words": _backwards([word for word in words if len(word) > 1]),
        "draws": np.array([True] if options.do_sample else [], bool),
        "biased_words": _backwards(list(biases)) if biases else np.zeros((0, 0), np.int32),
        "biases": np.array(_padded(list(biases.values()), 0) if biases else [], np.float32),
        "penalties": np.array(penalties if any(penalties) else [], np.float32),
        "forced": np.array([second, *_padded(options.forced_eos_token_id)] if forces else [], np.int32),
        "stop_transitions": stop_transitions(options.stop_strings),
    }
    return Rules(**rules)


def stacked(lines: Sequence[Rules], room_for: Sequence[Rules] = ()) -> Rules:
    """A batch's rules. Each array is padded, harmlessly, to the largest of its kind here or in `room_for`."""
    arrays: list[Any] = []
    for own, others in zip(zip(*lines, strict=True), zip(*lines, *room_for, strict=True), strict=True):
        shape = map(max, zip(*(array.shape for array in others), strict=True))
        nothing = NO_TOKEN if own[0].dtype == np.int32 else 0
        arrays.append(np.full((len(lines), *shape), nothing, own[0].dtype))
        for line, array in enumerate(own):
            arrays[-1][(line, *map(slice, array.shape))] = array
    return Rules._make(arrays)


def _backwards(words: Sequence[Sequence[int]]) -> np.ndarray:
    longest = _room_for(max(map(len, words), default=0))
    return np.array([[*word[::-1], *[NO_TOKEN] * (longest - len(word))] for word in _padded(words, ())], np.int32)


def _room_for(count: int) -> int:
    """8, 64, 512... entries, so that few shapes are compiled."""
    size = 8
    while size < count:
        size *= 8
    return size


def _padded(values: Sequence[Any], filler: Any = NO_TOKEN) -> list[Any]:
    return [*values, *[filler] * (_room_for(len(values)) - len(values))]


def apply_rules(
    scores: Float[Array, " vocab"],
    tokens: Int[Array, " capacity"],
    length: Int[Array, ""],
    new_tokens: Int[Array, ""],
    limit: Int[Array, ""],
    rules: Rules,
) -> Float[Array, " vocab"]:
    """The scores for what follows `tokens[:length]`, of which the last `new_tokens` were generated.

    The rules apply in transformers' order. `limit` is the length at which the text will end.
    """
    places = jnp.arange(len(tokens))
    if rules.biases.size:
        completed = completing_word(tokens, length, rules.biased_words)
        scores = scores.at[completed].add(rules.biases, mode="drop", wrap_negative_indices=False)
    scores = penalize_previous_tokens(scores, tokens, rules.repetition_penalty, places < length)
    if rules.penalties.size:
        generated = jnp.where((places >= length - new_tokens) & (places < length), tokens, NO_TOKEN)
        scores = _penalized(scores, generated, rules.penalties[0], rules.penalties[1])
    too_short = (new_tokens < rules.min_new_tokens) | (length < rules.min_length)
    banned = [
        rules.banned_tokens,
        jnp.where(too_short, rules.end_tokens, NO_TOKEN),
        repeating_ngram(tokens, length, rules.ngram_size),
        completing_word(tokens, length, rules.banned_words),
    ]
    scores = indexed_fill(scores, -jnp.inf, jnp.concatenate(banned))
    return _forced(scores, length, limit, rules.forced[0], rules.forced[1:]) if rules.forced.size else scores


def _penalized(scores: Array, generated: Int[Array, " capacity"], presence: Array, frequency: Array) -> Array:
    counts = jnp.zeros_like(scores).at[generated].add(1, mode="drop", wrap_negative_indices=False)
    return scores - frequency * counts - presence * jnp.minimum(counts, 1)


def _forced(scores: Array, length: Array, limit: Array, second: Array, last: Array) -> Array:
    is_last = (length == limit - 1) & (last[0] != NO_TOKEN)
    is_second = (length == 1) & (second != NO_TOKEN)
    only = indexed_fill(jnp.full_like(scores, -jnp.inf), 0, jnp.where(is_last, last, second))
    return jnp.where(is_last | is_second, only, scores)


def repeating_ngram(
    tokens: Int[Array, " capacity"], length: Int[Array, ""], size: Int[Array, ""]
) -> Int[Array, " capacity"]:
    """The tokens that would complete an n-gram that has already appeared."""
    places = jnp.arange(len(tokens))

    def matches_further_back(back: Array, matching: Array) -> Array:
        return matching & (tokens.at[places - back].get(mode="clip") == tokens[length - back])

    ends_an_ngram = (size > 0) & (places >= size - 1) & (places < length)
    repeats = jax.lax.fori_loop(1, jnp.minimum(size, len(tokens)), matches_further_back, ends_an_ngram)
    return jnp.where(repeats, tokens, NO_TOKEN)


def completing_word(
    tokens: Int[Array, " capacity"], length: Int[Array, ""], words: Int[Array, "words longest"]
) -> Int[Array, " words"]:
    """The last token of each banned word whose other tokens the text ends with."""
    places = length - jnp.arange(1, words.shape[1])
    recent = jnp.where(places >= 0, tokens.at[places].get(mode="clip"), NO_TOKEN)
    begun = ((words[:, 1:] == recent[None]) | (words[:, 1:] == NO_TOKEN)).all(-1)
    return jnp.where(begun, words[:, 0], NO_TOKEN)
