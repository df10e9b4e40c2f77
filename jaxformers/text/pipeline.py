"""A vocabulary with the steps that turn text into its ids, and its ids back into text."""

import functools
import re
from typing import Literal

import numpy as np

from jaxformers.text.backend import BYTE_ALPHABET, Backend, Spec, components
from jaxformers.text.ctrl import CONTINUES, WORD_END

Kind = Literal["wordpiece", "byte-level", "byte-fallback", "clip", "ctrl", "sentencepiece", "other"]

_BYTE_OF = {character: bytes([byte]) for byte, character in enumerate(BYTE_ALPHABET)}
_ONE_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


def vocabulary(spec: Spec) -> dict[str, int]:
    """The model's own tokens, without the added ones."""
    vocab = spec["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {token: index for index, (token, _) in enumerate(vocab)}


def kind_of(spec: Spec) -> Kind:
    model = spec["model"]
    splitters = {step["type"] for step in components(spec.get("pre_tokenizer"))}
    if "max_input_chars_per_word" in model and splitters == {"BertPreTokenizer"}:
        return "wordpiece"
    if "ByteLevel" in splitters or model.get("byte_level"):
        return "clip" if model.get("end_of_word_suffix") == WORD_END else "byte-level"
    if isinstance(model["vocab"], list) or ("Metaspace" in splitters and not model.get("byte_fallback")):
        return "sentencepiece"
    return "byte-fallback" if model.get("byte_fallback") else "other"


class Pipeline:
    """Adds no special tokens and cuts nothing.

    CTRL's back end has ids of its own: `vocab` is then CTRL's vocabulary, and `table` translates.
    """

    def __init__(
        self,
        spec: Spec,
        vocab: dict[str, int] | None = None,
        table: np.ndarray | None = None,
        *,
        splits_special: bool = False,
        backend: Backend | None = None,
    ) -> None:
        self.backend = backend or Backend(spec, splits_special)
        self.kind: Kind = kind_of(spec) if table is None else "ctrl"
        self.normalizer: Spec | None = spec.get("normalizer")
        self.splitters = components(spec.get("pre_tokenizer")) + components(spec.get("piece_normalizer"))
        self.adds_prefix_space = any(
            step.get("add_prefix_space") or step["type"] == "PrefixSpace" for step in self.splitters
        )
        self.added: dict[int, Spec] = {token["id"]: token for token in spec["added_tokens"]}
        self.backend_vocab = vocabulary(spec) | {token["content"]: id for id, token in self.added.items()}
        self.vocab = self.backend_vocab if vocab is None else vocab
        self.size = max(self.vocab.values()) + 1
        self.backend_unknown: int | None = spec["model"].get(
            "unk_id", self.backend_vocab.get(spec["model"].get("unk_token"))
        )
        self.continuation: str = spec["model"].get("continuing_subword_prefix") or ""
        self._has_byte_tokens = bool(spec["model"].get("byte_fallback")) or "<0xC3>" in self.backend_vocab
        self._table = table
        self._spellings: dict[int, bytes] = {}

    @functools.cached_property
    def tokens(self) -> dict[int, str]:
        return {id: token for token, id in self.vocab.items()}

    @functools.cached_property
    def backend_tokens(self) -> dict[int, str]:
        return self.tokens if self._table is None else {id: token for token, id in self.backend_vocab.items()}

    def lists(self, texts: list[str]) -> list[list[int]]:
        if self._table is None:
            return self.backend.lists(texts)
        return [ids.tolist() for ids in self.arrays(texts)]

    def arrays(self, texts: list[str]) -> list[np.ndarray]:
        return [self.translate(ids) for ids in self.backend.arrays(texts)]

    def translate(self, backend_ids: np.ndarray) -> np.ndarray:
        return backend_ids if self._table is None else self._table[backend_ids]

    def decode(self, ids: list[int]) -> str:
        if self.kind in ("byte-level", "clip"):
            text = b"".join(map(self.spelling, ids)).decode(errors="replace")
            return text.strip() if self.kind == "clip" else text
        if self.kind == "ctrl":
            return " ".join(self.tokens.get(id, "") for id in ids).replace(CONTINUES + " ", "").strip()
        return self.backend.decode(ids)

    def spelling(self, id: int) -> bytes:
        """What a token adds to a running text."""
        if id not in self._spellings:
            self._spellings[id] = self._spell(id) if id in self.tokens else b""
        return self._spellings[id]

    def _spell(self, id: int) -> bytes:
        token = self.tokens[id]
        if self.kind == "ctrl":
            return (token.removesuffix(CONTINUES) if token.endswith(CONTINUES) else token + " ").encode()
        if self.kind in ("byte-level", "clip"):
            if id in self.added:
                return token.encode()
            if self.kind == "clip":
                token = token.replace(WORD_END, " ")
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in token)
        if self._has_byte_tokens and (byte := _ONE_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        word = self._ordinary_word
        return self.backend.decode([word, id])[len(self.backend.decode([word])) :].encode()

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """Whether the space that a text's first token spells is one that encoding added."""
        word = next((id for token, id in self.vocab.items() if token[:1] == "\u2581" and token[1:].isalpha()), None)
        return word is not None and self.decode([word])[:1] != " "

    @functools.cached_property
    def _ordinary_word(self) -> int:
        return next((id for token, id in self.vocab.items() if token.isalpha()), 0)
