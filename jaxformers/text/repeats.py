"""Encoding each distinct word of a long text once.

tokenizers 0.x spends far longer on a word than Python takes to look it up, and most words repeat.
"""

import collections
import itertools
import re

import numpy as np

from jaxformers.text.pipeline import Pipeline

_MOST_WORDS = 1 << 19
_MOST_IDS = 1 << 22


def word_rule(pipeline: Pipeline) -> re.Pattern[str] | None:
    """Matches that cover any text, and that have the same ids alone as in it. None if none are known."""
    for token in pipeline.added.values():
        if token["rstrip"] or re.search(r"\s", token["content"]) or (token["normalized"] and pipeline.normalizer):
            return None
    if pipeline.kind == "ctrl":
        return re.compile(r" *+[^ \n]*+\n?")
    splitters = [(step["type"], step.get("use_regex", True)) for step in pipeline.splitters]
    if pipeline.kind == "wordpiece" or (splitters == [("ByteLevel", True)] and pipeline.normalizer is None):
        stops = " " if pipeline.adds_prefix_space else r" \r\n"
        # A word takes the spaces before it, and ends only where a non-space meets one of the stops.
        return re.compile(rf"\s*+\S*+(?:(?![{stops}])\s++\S*+)*+")
    return None


class WordCache:
    """Lives for one text, so threads never share one."""

    _numbers: dict[str, int]
    _ids: np.ndarray  # Those of every word, in the order of their numbers.
    _sizes: np.ndarray

    def __init__(self, pipeline: Pipeline, rule: re.Pattern[str]) -> None:
        self._pipeline, self._rule = pipeline, rule
        self._forget()

    def encode(self, pieces: list[str]) -> np.ndarray:
        """The ids of the pieces, end to end."""
        if len(self._sizes) > _MOST_WORDS or len(self._ids) > _MOST_IDS:
            self._forget()
        words = itertools.chain.from_iterable(map(self._rule.findall, pieces))
        used = np.fromiter(map(self._numbers.__getitem__, words), np.intp)
        rows = self._pipeline.backend.lists(list(itertools.islice(self._numbers, len(self._sizes), None)))
        new_ids = self._pipeline.translate(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        self._ids = np.concatenate([self._ids, new_ids])
        self._sizes = np.concatenate([self._sizes, np.fromiter(map(len, rows), np.intp)])
        lengths = self._sizes[used]
        # Each word's ids move from where they end in the cache to where they end in the result.
        shifts = np.cumsum(self._sizes)[used] - np.cumsum(lengths)
        return self._ids[np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def _forget(self) -> None:
        self._numbers = collections.defaultdict(itertools.count().__next__)
        self._ids = np.empty(0, np.int32)
        self._sizes = np.empty(0, np.intp)
