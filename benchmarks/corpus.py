"""The text that workloads are cut from."""

import contextlib
import csv
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

if TYPE_CHECKING:
    from jaxformers import Tokenizer


@cache
def checkpoint(model: str) -> Path:
    """A model's local folder. Engines are given this, so that no load time includes the network."""
    if Path(model).is_dir():
        return Path(model)
    # By name, since a mirror of the Hub may give no listing.
    wanted = ["config_sentence_transformers.json", "sentence_bert_config.json", "modules.json", "1_Pooling/config.json"]
    wanted += ["model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    wanted += [
        "special_tokens_map.json",
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "spiece.model",
        "preprocessor_config.json",
    ]
    for name in wanted:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    return Path(hf_hub_download(model, "config.json")).parent


@cache
def tokenizer(model: str) -> "Tokenizer":
    from jaxformers import load_tokenizer  # The peers' environment imports this file too.

    return load_tokenizer(checkpoint(model))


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
        return self._first(count, tokenizer(model).encode(text, add_special_tokens=False), "tokens")

    def rows(self, model: str, lengths: list[int]) -> list[list[int]]:
        """Consecutive runs of tokens with these lengths."""
        tokens = iter(self.tokens(model, sum(lengths)))
        return [[next(tokens) for _ in range(length)] for length in lengths]

    def _first(self, count: int, items: list, kind: str) -> list:
        if len(items) < count:
            raise ValueError(f"{self.name} has {len(items)} {kind} and {count} are needed: use a longer text")
        return items[:count]
