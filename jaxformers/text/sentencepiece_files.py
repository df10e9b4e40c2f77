"""A SentencePiece model with no tokenizer.json beside it, restated as that file would have it."""

import base64
from typing import Any

from jaxformers.text.backend import Spec, new_spec
from jaxformers.text.classes import Stages

FILES = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model", "spm.model")

_CONTROL, _USER_DEFINED = 3, 4


def import_sentencepiece() -> Any:
    try:
        import sentencepiece
        import sentencepiece.sentencepiece_model_pb2
    except ImportError:
        raise ValueError(
            "reading a SentencePiece file needs the sentencepiece extra. "
            'In the jaxformers checkout, run `pip install ".[sentencepiece]"`'
        ) from None
    return sentencepiece


def has_denormalizer(model: Any) -> bool:
    """Whether it has rules for decoded text, such as those that turn case marks back into capitals."""
    return bool(model.denormalizer_spec.precompiled_charsmap)


def sentencepiece_spec(content: bytes, kind: Stages | None, sentinels: list[str]) -> Spec:
    """With the ids that transformers gives the pieces for a class of that `kind`."""
    model = import_sentencepiece().sentencepiece_model_pb2.ModelProto.FromString(content)
    if not model.pieces:
        raise ValueError("the SentencePiece file has no pieces")
    if has_denormalizer(model):
        raise ValueError("its denormalizer_spec has rules for decoding, which are followed only for Marian")
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    if kind == "t5":
        pieces += _unscored(*reversed(sentinels))
    elif kind == "xlm-roberta":
        pieces = _unscored("<s>", "<pad>", "</s>", "<unk>") + pieces[3:] + _unscored("<mask>")
    elif kind == "camembert":
        first = [*_unscored("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>"), ("<unk>NOTUSED", -100.0)]
        pieces = first + pieces[1:] + _unscored("<mask>")
    elif kind not in ("albert", "llama", "deberta"):
        raise ValueError(
            "only a T5, ALBERT, XLM-RoBERTa, CamemBERT, DeBERTa or Llama tokenizer is read from such a file"
        )

    ids = {token: id for id, (token, _) in enumerate(pieces)}
    whole_types = (_CONTROL, _USER_DEFINED) if kind == "llama" else (_CONTROL,)
    added = [
        {"id": ids[piece.piece], "content": piece.piece, "normalized": False, "special": piece.type == _CONTROL}
        for piece in model.pieces
        if piece.type in whole_types and piece.piece in ids
    ]
    if kind == "llama":
        return new_spec({"type": "BPE", "vocab": ids, "merges": _merges(ids)}, added_tokens=added)
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    normalizer = {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None
    return new_spec({"type": "Unigram", "vocab": pieces}, normalizer=normalizer, added_tokens=added)


def _unscored(*tokens: str) -> list[tuple[str, float]]:
    return [(token, 0.0) for token in tokens]


def _merges(ids: dict[str, int]) -> list[list[str]]:
    """SentencePiece keeps none: any two pieces that spell a third may join, the earliest third first."""
    halves = ([token[:cut], token[cut:]] for token in ids for cut in range(1, len(token)))
    return [pair for pair in halves if pair[0] in ids and pair[1] in ids]
