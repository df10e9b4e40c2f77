"""Marian's tokenizer: a SentencePiece model for each language splits the text, and one vocabulary numbers it."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxformers.text.backend import Backend, Spec
from jaxformers.text.sentencepiece_files import import_sentencepiece

FILES = ("source.spm", "target.spm", "vocab.json")

_LANGUAGE_CODE = re.compile(">>.*?<<", re.DOTALL)


def marian_spec(vocab: dict[str, int]) -> Spec:
    """What describes the vocabulary. No model of the tokenizers library is built from it."""
    return {"model": {"vocab": vocab}}


class MarianBackend(Backend):
    def __init__(self, content: bytes, spec: Spec, unknown: int, splits_special: bool) -> None:
        self._splitter: Any = import_sentencepiece().SentencePieceProcessor(model_proto=content)
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._ids, self._unknown = spec["model"]["vocab"] | added, unknown
        self._tokens = {id: token for token, id in self._ids.items()}
        longest_first = sorted([] if splits_special else added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def lists(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._ids.get(piece, self._unknown) for piece in self._pieces(text)] for text in texts]

    def arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.lists(texts)]

    def decode(self, ids: list[int]) -> str:
        return "".join(self._tokens.get(id, "") for id in ids).replace("\u2581", " ").removeprefix(" ")

    def _pieces(self, text: str) -> list[str]:
        pieces: list[str] = []
        for index, part in enumerate(self._added.split(text)):
            if index % 2:
                pieces.append(part)
            elif code := _LANGUAGE_CODE.match(part):
                pieces += [code[0], *self._splitter.encode(part[code.end() :], out_type=str)]
            else:
                pieces += self._splitter.encode(part, out_type=str)
        return pieces
