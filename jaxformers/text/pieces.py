"""Cutting a long text where its ids cannot change, to encode it on all cores in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxformers.errors import InputError
from jaxformers.text.backend import COMPILES, components
from jaxformers.text.pipeline import Pipeline
from jaxformers.text.repeats import WordCache, word_rule

PIECE_CHARACTERS = 1 << 15
BLOCK_CHARACTERS = 1 << 21
LONGEST_UNCUT = 1 << 23

_PUNCTUATION = ',.;:!?"/\u3001\u3002\uff01\uff0c\uff1f'
_BEFORE_SPACE = r"(?<=\S)(?= )"


def cut_rule(pipeline: Pipeline) -> re.Pattern[str] | None:
    """The places that always lie between two of the pre-tokenizer's words, if any are known."""
    splitters = [step["type"] for step in pipeline.splitters]
    if pipeline.kind == "ctrl":
        return re.compile(r"(?<=\n)|(?<=\S)(?=[ \t\r])")
    if pipeline.kind == "wordpiece":
        isolates_han = any(step.get("handle_chinese_chars") for step in components(pipeline.normalizer))
        han = "\u4e00-\u9fff" * isolates_han
        return re.compile(rf"(?<=\S)(?=[ \t\r\n{_PUNCTUATION}{han}])")
    if pipeline.kind == "clip" or (pipeline.kind == "sentencepiece" and "WhitespaceSplit" in splitters):
        return re.compile(r"(?<=\S)(?=[ \t\r\n])")
    if pipeline.kind == "byte-level" and splitters == ["ByteLevel"]:
        if not pipeline.splitters[0].get("use_regex", True):
            return None
        if pipeline.adds_prefix_space:  # A piece that starts with anything else would gain a space.
            return re.compile(_BEFORE_SPACE)
        return re.compile(rf"(?<=\S)(?=[ \t\r\n])|(?<=[^\W_])(?=[{_PUNCTUATION}])|(?<=[a-z])(?=[0-9])")
    if pipeline.kind in ("byte-level", "sentencepiece") and splitters:
        return re.compile(r"(?<=[^\W_])(?= [^\W_])")
    return None


class Cutter:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._rule = cut_rule(pipeline)
        self._word_rule = None if COMPILES else word_rule(pipeline)
        self._reach = 16 + 2 * max((len(token["content"]) for token in pipeline.added.values()), default=0)

    def encode(self, text: str) -> np.ndarray:
        blocks = (text[at : at + BLOCK_CHARACTERS] for at in range(0, len(text), BLOCK_CHARACTERS))
        return joined(self.stream(blocks))

    def stream(self, blocks: Iterable[str], name: str | None = None) -> Iterator[np.ndarray]:
        """The ids of the blocks' concatenation. A named file that cannot be cut is refused."""
        encode = WordCache(self._pipeline, self._word_rule).encode if self._word_rule else self._encode_pieces
        rest = ""
        for block in blocks:
            searched = max(len(rest) - self._reach, 0)
            *pieces, rest = self._split(rest + block, searched)
            if name is not None and len(rest) > LONGEST_UNCUT:
                raise InputError(
                    f"{name} runs for more than {LONGEST_UNCUT:,} characters with no place where this "
                    "tokenizer can cut it, such as a space. Check that it is text, or split it into files."
                )
            if pieces:
                yield encode(pieces)
        yield encode([rest])

    def _encode_pieces(self, pieces: list[str]) -> np.ndarray:
        return np.concatenate(self._pipeline.arrays(pieces), dtype=np.int32)

    def _split(self, text: str, searched: int) -> list[str]:
        cuts = [0]
        at = max(searched, PIECE_CHARACTERS)
        # The end of the text may be the start of an added token that the next block completes.
        while self._rule and (match := self._rule.search(text, at, len(text) - self._reach)):
            at = match.start()
            if self._leaves_ids_alone(text, at):
                cuts.append(at)
                at += PIECE_CHARACTERS
            else:
                at += 1
        return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]

    def _leaves_ids_alone(self, text: str, at: int) -> bool:
        """The rule knows nothing of added tokens, which may hold a space or swallow one."""
        left, right = text[max(at - self._reach, 0) : at], text[at : at + self._reach]
        whole, first, second = (self._pipeline.backend.lists([part])[0] for part in (left + right, left, right))
        return whole == first + second


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate int32 arrays without holding them all twice."""
    buffer = bytearray()
    for array in arrays:
        buffer += array.data
    return np.frombuffer(buffer, np.int32)
