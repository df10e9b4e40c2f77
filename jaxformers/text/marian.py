"""Marian's and M2M-100's tokenizers: a SentencePiece model splits the text, and a vocabulary of its own numbers it."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxformers.text.backend import Backend, Spec
from jaxformers.text.sentencepiece_files import has_denormalizer, import_sentencepiece

FILES = ("source.spm", "target.spm", "vocab.json")
M2M_FILES = ("sentencepiece.bpe.model", "vocab.json")

_LANGUAGE_CODE = re.compile(">>.*?<<", re.DOTALL)


def marian_spec(vocab: dict[str, int]) -> Spec:
    """What describes the vocabulary. No model of the tokenizers library is built from it."""
    return {"model": {"vocab": vocab}}


def backends(files: Sequence[bytes], spec: Spec, unknown: int, splits_special: bool) -> list[Backend]:
    """The source language's, and the target's. `files` are the two languages' models, or the one for all."""
    models = [import_sentencepiece().SentencePieceProcessor(model_proto=content) for content in files]
    return [MarianBackend(both, spec, unknown, splits_special) for both in (models, models[::-1])]


class MarianBackend(Backend):
    def __init__(self, models: Sequence[Any], spec: Spec, unknown: int, splits_special: bool) -> None:
        """`models` are the languages' SentencePiece models, its own first."""
        self._models, self._splitter = models, models[0]
        proto = import_sentencepiece().sentencepiece_model_pb2.ModelProto
        self.rewrites_text = any(has_denormalizer(proto.FromString(one.serialized_model_proto())) for one in models)
        added = self._whole = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self._ids, self._unknown = spec["model"]["vocab"] | added, unknown
        self._tokens = {id: token for token, id in self._ids.items()}
        longest_first = sorted([] if splits_special else added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def lists(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._ids.get(piece, self._unknown) for piece in self._pieces(text)] for text in texts]

    def arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.lists(texts)]

    def decode(self, ids: list[int]) -> str:
        tokens = [self._tokens[id] for id in ids if id in self._tokens]
        pieces = [token for token in tokens if token not in self._whole]
        # The ids may be of either language. Only the model that has a piece knows what it stands for.
        model = min(self._models, key=lambda one: sum(one.piece_to_id(piece) == one.unk_id() for piece in pieces))
        text = ""
        for is_added, group in itertools.groupby(tokens, self._whole.__contains__):
            run = list(group)
            text += " ".join(run) + " " if is_added else model.decode_pieces(run)
        # SentencePiece leaves a piece that it does not have as it is.
        text = text.replace("\u2581", " ").removeprefix(" ")
        return text.removesuffix(" ") if tokens and tokens[-1] in self._whole else text

    def _pieces(self, text: str) -> list[str]:
        pieces: list[str] = []
        for index, part in enumerate(self._added.split(text)):
            if index % 2:
                pieces.append(part)
            elif len(self._models) > 1 and (code := _LANGUAGE_CODE.match(part)):
                pieces += [code[0], *self._splitter.encode(part[code.end() :], out_type=str)]
            else:
                pieces += self._splitter.encode(part, out_type=str)
        return pieces
