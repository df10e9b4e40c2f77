"""Rules that change the scores of the next token.

Every option is an array here, so a new value never compiles a new program, and a rule that is off
costs next to nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxformers.decoding.options import Options
from jaxformers.decoding.stopping import Stops
from jaxformers.kernels import indexed_fill, penalize_previous_tokens

NO_TOKEN = -1


class Rules(NamedTuple):
    temperature: Float[Array, ""]
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]
    repetition_penalty: Float[Array, ""]
    ngram_size: Int[Array, ""]
    min_new_tokens: Int[Array, ""]
    length_penalty: Float[Array, ""]
    stop_when_full: Bool[Array, ""]
    never_stop_early: Bool[Array, ""]
    end_tokens: Int[Array, " ends"]
    banned_tokens: Int[Array, " banned"]
    banned_words: Int[Array, "words longest"]
    """Each word backwards: its last token, then the tokens that must come before it."""
    stops: Stops | None


def make_rules(options: Options, stops: Stops | None) -> Rules:
    # As in transformers, bad_words_ids cannot ban an end token.
    words = [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in options.eos_token_id]
    phrases = [word[::-1] for word in words if len(word) > 1]
    longest = len(_padded(max(phrases, key=len, default=())))
    rules: list[Any] = [
        np.float32(options.temperature),
        np.int32(options.top_k or 2**30),
        np.float32(options.top_p),
        np.float32(options.repetition_penalty),
        np.int32(options.no_repeat_ngram_size),
        np.int32(options.min_new_tokens),
        np.float32(options.length_penalty),
        np.bool_(options.early_stopping not in (False, "never")),
        np.bool_(options.early_stopping == "never"),
        np.array(options.eos_token_id or [NO_TOKEN], np.int32),
        np.array(_padded([*options.suppress_tokens, *(word[0] for word in words if len(word) == 1)]), np.int32),
        np.array([[*word, *[NO_TOKEN] * (longest - len(word))] for word in _padded(phrases, ())], np.int32),
        stops,
    ]
    return Rules(*jax.device_put(rules))


def _padded(values: Sequence[Any], filler: Any = NO_TOKEN) -> list[Any]:
    """Fill up to 8, 64, 512... entries, so that few shapes are compiled."""
    size = 8
    while size < len(values):
        size *= 8
    return [*values, *[filler] * (size - len(values))]


def apply_rules(
    scores: Float[Array, " vocab"],
    tokens: Int[Array, " horizon"],
    length: Int[Array, ""],
    new_tokens: Int[Array, ""],
    rules: Rules,
) -> Float[Array, " vocab"]:
    """The scores for what follows `tokens[:length]`, of which the last `new_tokens` were generated."""
    real = jnp.arange(len(tokens)) < length
    scores = penalize_previous_tokens(scores, tokens, rules.repetition_penalty, real)
    banned = [
        rules.banned_tokens,
        jnp.where(new_tokens < rules.min_new_tokens, rules.end_tokens, NO_TOKEN),
        repeating_ngram(tokens, length, rules.ngram_size),
        completing_word(tokens, length, rules.banned_words),
    ]
    return indexed_fill(scores, -jnp.inf, jnp.concatenate(banned))


def repeating_ngram(
    tokens: Int[Array, " horizon"], length: Int[Array, ""], size: Int[Array, ""]
) -> Int[Array, " horizon"]:
    """The tokens that would complete an n-gram that has already appeared."""
    places = jnp.arange(len(tokens))

    def matches_further_back(back: Array, matching: Array) -> Array:
        return matching & (tokens.at[places - back].get(mode="clip") == tokens[length - back])

    ends_an_ngram = (size > 0) & (places >= size - 1) & (places < length)
    repeats = jax.lax.fori_loop(1, jnp.minimum(size, len(tokens)), matches_further_back, ends_an_ngram)
    return jnp.where(repeats, tokens, NO_TOKEN)


def completing_word(
    tokens: Int[Array, " horizon"], length: Int[Array, ""], words: Int[Array, "words longest"]
) -> Int[Array, " words"]:
    """The last token of each banned word whose other tokens the text ends with."""
    places = length - jnp.arange(1, words.shape[1])
    recent = jnp.where(places >= 0, tokens.at[places].get(mode="clip"), NO_TOKEN)
    begun = ((words[:, 1:] == recent[None]) | (words[:, 1:] == NO_TOKEN)).all(-1)
    return jnp.where(begun, words[:, 0], NO_TOKEN)
