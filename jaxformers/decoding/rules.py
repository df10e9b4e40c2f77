"""What the options do to the scores of a sequence's next token, worked out on the host as a few changes."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt32

from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Request


class Changes(NamedTuple):
    """For each of some ids. A list that is shorter than `ids` has zeros for the others."""

    ids: Sequence[int] = ()
    biases: Sequence[float] = ()
    """Minus infinity for a ban."""
    are_seen: Sequence[bool] = ()
    times_generated: Sequence[int] = ()
    are_forced: bool = False
    """Whether instead these ids are the only ones allowed."""


def changes_for(options: Options, tokens: Sequence[int], prompt_length: int, limit: int) -> Changes:
    """For what follows `tokens`, in a text that will end at the length `limit`."""
    if options.forced_eos_token_id and len(tokens) == limit - 1:
        return Changes(options.forced_eos_token_id, are_forced=True)
    if options.forced_bos_token_id is not None and len(tokens) == 1:
        return Changes([options.forced_bos_token_id], are_forced=True)

    biases: dict[int, float] = {}
    for word, bias in options.sequence_bias:
        if _would_complete(tokens, word):
            biases[word[-1]] = biases.get(word[-1], 0) + bias
    biases |= dict.fromkeys(_banned(options, tokens, prompt_length), -math.inf)
    seen = set(tokens) if options.repetition_penalty != 1 else set()
    times = collections.Counter(tokens[prompt_length:]) if options.presence_penalty or options.frequency_penalty else {}
    if not (biases or seen or times):
        return Changes()
    ids, only_seen = list({*biases, *times}), seen.difference(biases, times)
    return Changes(
        [*ids, *only_seen],
        [biases.get(token, 0) for token in ids],
        [token in seen for token in ids] + [True] * len(only_seen),
        [times.get(token, 0) for token in ids],
    )


def yielding_to(allowed: UInt32[np.ndarray, " words"], changes: Changes) -> Changes:
    """Without their bans, if those would leave none of the tokens that a grammar allows."""
    banned = [token for token, bias in zip(changes.ids, changes.biases, strict=False) if bias == -math.inf]
    if not banned:
        return changes
    allowed_but_banned = sum((int(allowed[token // 32]) >> token % 32) & 1 for token in banned)
    if allowed_but_banned < np.bitwise_count(allowed).sum():
        return changes
    return changes._replace(biases=[0 if bias == -math.inf else bias for bias in changes.biases])


def follows_each_token(options: Options) -> bool:
    """Whether the changes depend on the last few tokens, so that the host must see each before the next is chosen."""
    words = (*options.bad_words_ids, *(word for word, _ in options.sequence_bias))
    return bool(options.no_repeat_ngram_size) or any(len(word) > 1 for word in words)


def steps_unchanged(request: Request, length: int) -> int:
    """For how many steps a text can go on with the same changes, but for the penalties on its new tokens."""
    options = request.job.options
    if follows_each_token(options):
        return 1
    shortest = max(len(request.prompt) + options.min_new_tokens, options.min_length)
    end = request.limit - bool(options.forced_eos_token_id)
    return max(min(end, shortest if length < shortest else end) - length, 1)


def _banned(options: Options, tokens: Sequence[int], prompt_length: int) -> list[int]:
    banned = list(options.suppress_tokens)
    if len(tokens) - prompt_length < options.min_new_tokens or len(tokens) < options.min_length:
        banned += options.eos_token_id
    for word in options.bad_words_ids:
        is_an_end_token = len(word) == 1 and word[0] in options.eos_token_id  # As in transformers, it stays allowed.
        if _would_complete(tokens, word) and not is_an_end_token:
            banned.append(word[-1])
    if 0 < options.no_repeat_ngram_size <= len(tokens):
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), options.no_repeat_ngram_size)
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1:, 1:]).all(-1), -1].tolist()
    return banned


def _would_complete(tokens: Sequence[int], word: tuple[int, ...]) -> bool:
    """Whether the text ends with all of a word but its last token."""
    return len(word) == 1 or tuple(tokens[1 - len(word) :]) == word[:-1]
