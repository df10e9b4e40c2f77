"""Whole words, which entities and answers are made of."""

import unicodedata
from typing import NamedTuple

import regex

# Thai and Lao, Myanmar, Khmer, kana, and Chinese characters: scripts that put no spaces between words.
_UNSPACED = regex.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
# What a reader sees as one character, with the invisible ones that Unicode lets no word end before.
_CLUSTER = regex.compile(r"(?=\S)\X[\p{Word_Break=Extend}\p{Word_Break=Format}\p{Word_Break=ZWJ}]*")
_EMOJI_ENDS = ("\ufe0f", "\u20e3")  # These make a picture even of a letter or a digit.


class Word(NamedTuple):
    token: int  # The index of its first token.
    start: int
    end: int


def whole_words(text: str, spans: list[tuple[int, int]], word_ids: list[int], *, split_further: bool) -> list[Word]:
    """Join tokens into the pre-tokenizer's words, without the white space around them.

    SentencePiece and CTRL split at spaces only, so "Paris," or a whole Chinese sentence would be one word.
    `split_further` also ends a word at punctuation, and at any token of a script without spaces.

    No word ends inside a cluster, such as a letter with its marks or an emoji sequence.
    """
    clusters = _clusters(text)
    words: list[Word] = []
    for token, (start, end) in enumerate(spans):
        starts_word = token == 0 or word_ids[token] != word_ids[token - 1]
        if token and 0 < start < len(text):
            before, after = (text[clusters.get(at, slice(at, at + 1))] for at in (start - 1, start))
            if _stands_alone(before) or _stands_alone(after):
                starts_word |= split_further
            elif len(before) > 1 and before[0].isalpha() and after[0].isalpha():
                starts_word = False  # The pre-tokenizer took a mark or a joiner for punctuation or a space.
            if start in clusters and clusters[start].start < start:
                starts_word = False
        if token and start < words[-1].end:  # One character may take several tokens.
            starts_word = False
        if starts_word:
            words.append(Word(token, start, end))
        else:
            words[-1] = words[-1]._replace(end=max(end, words[-1].end))
    return _stripped(text, words, clusters)


def _clusters(text: str) -> dict[int, slice]:
    """For each index that lies in a cluster of several code points, that cluster."""
    if text.isascii():
        return {}
    spans = (match.span() for match in _CLUSTER.finditer(text))
    return {at: slice(start, end) for start, end in spans if end - start > 1 for at in range(start, end)}


def _stripped(text: str, words: list[Word], clusters: dict[int, slice]) -> list[Word]:
    stripped = []
    for token, start, end in words:
        if letters := text[start:end].lstrip():
            start = end - len(letters)
            end = start + len(letters.rstrip())
            if end - 1 in clusters:  # A normalizer may have dropped the last marks, so that no token has them.
                end = clusters[end - 1].stop
            stripped.append(Word(token, start, end))
    return stripped


def _stands_alone(cluster: str) -> bool:
    is_symbol = unicodedata.category(cluster[0])[0] in "PS" or cluster.endswith(_EMOJI_ENDS)
    return is_symbol or bool(_UNSPACED.match(cluster))
