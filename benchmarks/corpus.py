"""The text that workloads are cut from."""

import csv
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer


@cache
def checkpoint(model: str) -> Path:
    """A model's local folder. Engines are given this, so that no load time includes the network."""
    wanted = ["config*.json", "*_config.json", "modules.json", "1_Pooling/*", "model.safetensors"]
    wanted += ["tokenizer.json", "special_tokens_map.json", "vocab.*", "merges.txt", "spiece.model"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))


@cache
def tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))


class Corpus:
    """A text file, or else the language reference that ships with Python, and optional scored pairs."""

    def __init__(self, path: Path | None = None, sts: Path | None = None) -> None:
        self.name = path.name if path else "Python's language reference"
        self.text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
        rows = list(csv.reader(sts.read_text(encoding="utf-8").splitlines())) if sts else []
        self.pair_scores = [float(score) for _, _, score in rows]
        self.pair_texts = [text for row in rows for text in row[:2]]

    def paragraphs(self, count: int) -> list[str]:
        """The first paragraphs, each on one line. Those under five words are mostly headings."""
        blocks = (block.split() for block in re.split(r"\n\s*\n", self.text))
        return self._first(count, [" ".join(words) for words in blocks if len(words) >= 5], "paragraphs")

    def sentences(self, count: int) -> list[str]:
        sentences = re.split(r"(?<=[.!?]) ", " ".join(self.text.split()))
        return self._first(count, sentences, "sentences")

    def tokens(self, model: str, count: int) -> list[int]:
        """The first tokens, with whitespace collapsed."""
        # Every word is at least one token, so the rest of a long file need not be tokenized.
        text = " ".join(self.text.split()[:count])
        return self._first(count, tokenizer(model).encode(text, add_special_tokens=False).ids, "tokens")

    def rows(self, model: str, lengths: list[int]) -> list[list[int]]:
        """Consecutive runs of tokens with these lengths."""
        tokens = iter(self.tokens(model, sum(lengths)))
        return [[next(tokens) for _ in range(length)] for length in lengths]

    def _first(self, count: int, items: list, kind: str) -> list:
        if len(items) < count:
            raise ValueError(f"{self.name} has {len(items)} {kind} and {count} are needed: use a longer text")
        return items[:count]
