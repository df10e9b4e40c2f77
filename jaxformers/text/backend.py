"""One face for tokenizers 0.x and 1.x, which give the same ids through different calls."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

Spec = dict[str, Any]  # The content of a tokenizer.json.

COMPILES = int(tokenizers.__version__.partition(".")[0]) >= 1
"""From 1.0 on, a tokenizer is compiled before it is used."""


class Backend:
    """Text to bare ids. It never changes once built, so threads can share it."""

    rewrites_text = False
    """Whether decoding applies rules to the joined text, so that a token has no spelling of its own."""

    def __init__(self, spec: Spec, splits_special: bool = False) -> None:
        bare = spec | {"truncation": None, "padding": None, "post_processor": None}
        built: Any = tokenizers.Tokenizer.from_str(json.dumps(bare))
        self._options = {"add_special_tokens": False}
        if COMPILES:
            self._options["encode_special_tokens"] = splits_special
        else:
            built.encode_special_tokens = splits_special
        self._library = built.compile() if COMPILES else built

    def lists(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(texts)]

    def arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if COMPILES:  # Making Python integers would take longer than the encoding.
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in self._encode(texts)]
        return [np.array(encoding.ids, np.int32) for encoding in self._encode(texts)]

    def decode(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)

    def _encode(self, texts: Sequence[str]) -> list[Any]:
        if len(texts) == 1:  # Not worth waking the thread pool.
            return [self._library.encode(texts[0], **self._options)]
        batch = self._library.encode_batch if COMPILES else self._library.encode_batch_fast
        return batch(texts, **self._options)


def components(stage: Spec | None) -> list[Spec]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if not stage:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    steps = next(value for value in stage.values() if isinstance(value, list))
    return [inner for step in steps for inner in components(step)]


def _byte_alphabet() -> list[str]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    stand_ins = map(chr, range(256, 512))
    visible = [chr(byte).isprintable() and byte != ord(" ") for byte in range(256)]
    return [chr(byte) if visible[byte] else next(stand_ins) for byte in range(256)]


BYTE_ALPHABET = _byte_alphabet()


def byte_level_spec(vocab: dict[str, int], merges: list[list[str]]) -> Spec:
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return new_spec({"type": "BPE", "vocab": vocab, "merges": merges}, pre_tokenizer=step, decoder=step)


def new_spec(model: Spec, **stages: Any) -> Spec:
    empty = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": [], **empty, **stages, "model": model}
