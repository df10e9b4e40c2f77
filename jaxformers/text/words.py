"""Whole words, which entities and answers are made of."""

import re
import unicodedata
from typing import NamedTuple

# Thai and Lao, Myanmar, Khmer, kana, and Chinese characters: scripts that put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)


class Word(NamedTuple):
    token: int  # The index of its first token.
    start: int
    end: int


def whole_words(text: str, spans: list[tuple[int, int]], word_ids: list[int], *, split_further: bool) -> list[Word]:
    """Join tokens into the pre-tokenizer's words, without the white space around them.

    SentencePiece and CTRL split at spaces only, so "Paris," or a whole Chinese sentence would be one word.
    `split_further` also ends a word at punctuation, and at any token of a script without spaces.
    """
    words: list[Word] = []
    for token, (start, end) in enumerate(spans):
        starts_word = token == 0 or word_ids[token] != word_ids[token - 1]
        if split_further and token and start < len(text):
            starts_word |= _stands_alone(text[start]) or _stands_alone(text[start - 1])
            # One character may take several tokens, and a mark belongs to the letter before it.
            starts_word &= start >= words[-1].end and unicodedata.category(text[start])[0] != "M"
        if starts_word:
            words.append(Word(token, start, end))
        else:
            words[-1] = words[-1]._replace(end=max(end, words[-1].end))
    stripped = []
    for token, start, end in words:
        if letters := text[start:end].lstrip():
            start = end - len(letters)
            stripped.append(Word(token, start, start + len(letters.rstrip())))
    return stripped


def _stands_alone(char: str) -> bool:
    return unicodedata.category(char)[0] in "PS" or bool(_UNSPACED.match(char))
