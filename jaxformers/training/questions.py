"""Questions in SQuAD's shape, as windows over each context with the answer's first and last token."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxformers.errors import InputError
from jaxformers.text.codec import Codec
from jaxformers.text.windows import Window, answer_overlap

_NO_ANSWER = (0, 0)  # The class token.


class AnsweredWindow(NamedTuple):
    window: Window
    answer: tuple[int, int]
    """The indices in the window of the answer's first and last token."""


def answered_windows(codec: Codec, question: str, context: str, answers: Any, limit: int) -> Iterator[AnsweredWindow]:
    if not (isinstance(question, str) and isinstance(context, str)):
        raise InputError(f"The question and the context must be texts, not {question!r:.40} and {context!r:.40}.")
    taken = len(codec.encode_rows([question], [""]).ids[0])
    if taken >= limit:
        raise InputError(f"The question takes {taken} tokens, which leaves none of max_length={limit} for its context.")
    cover = codec.cover(question, context, limit, answer_overlap(limit - taken))
    start, end = _characters(answers, context)
    tokens = [index for index, (left, right) in enumerate(cover.spans) if left < end and right > start]
    for window, held in zip(cover.windows, cover.ranges, strict=True):
        if tokens and tokens[0] in held and tokens[-1] in held:
            shift = cover.lead - held.start
            yield AnsweredWindow(window, (tokens[0] + shift, tokens[-1] + shift))
        else:
            yield AnsweredWindow(window, _NO_ANSWER)


def _characters(answers: Any, context: str) -> tuple[int, int]:
    """The slice of the context that holds the first answer. It is empty for a question that has none."""
    try:
        given = list(zip(answers["text"], answers["answer_start"], strict=True))
    except (KeyError, IndexError, TypeError, ValueError):
        given = None
    if given is None or not all(isinstance(text, str) and isinstance(at, numbers.Integral) for text, at in given):
        raise InputError(f'The answers are {answers!r:.80}. Give {{"text": ["London"], "answer_start": [22]}}.')
    if not given:
        return 0, 0
    text, start = given[0]
    if start < 0 or not context.startswith(text, start):
        raise InputError(
            f"The answer is {text!r:.40}, but the context has {context[start : start + len(text)]!r:.40} "
            f"at answer_start={start}. Give the index of the answer's first character."
        )
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())
