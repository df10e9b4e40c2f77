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
    longest = _room_for(max(map(len, phrases), default=0))
    banned = [*options.suppress_tokens, *(word[0] for word in words if len(word) == 1)]
    filled_phrases = [[*phrase, *[NO_TOKEN] * (longest - len(phrase))] for phrase in _padded(phrases, ())]
    rules: dict[str, Any] = {
        "temperature": np.float32(options.temperature),
        "top_k": np.int32(options.top_k or 2**30),
        "top_p": np.float32(options.top_p),
        "repetition_penalty": np.float32(options.repetition_penalty),
        "ngram_size": np.int32(options.no_repeat_ngram_size),
        "min_new_tokens": np.int32(options.min_new_tokens),
        "length_penalty": np.float32(options.length_penalty),
        "stop_when_full": np.bool_(options.early_stopping not in (False, "never")),
        "never_stop_early": np.bool_(options.early_stopping == "never"),
        "end_tokens": np.array(options.eos_token_id or [NO_TOKEN], np.int32),
        "banned_tokens": np.array(_padded(banned), np.int32),
        "banned_words": np.array(filled_phrases, np.int32),
        "stops": stops,
    }
    return jax.device_put(Rules(**rules))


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
