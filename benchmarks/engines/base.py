"""The batching and pooling that peers leave to their caller, done as a careful caller would."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

Rows = list[list[int]]

# A CPU is saturated well below this many tokens, and larger batches fall out of its caches.
BATCH_TOKENS = 1024


def sorted_batches(rows: Rows, most_padding: float) -> Iterator[list[int]]:
    """Indices of rows, in batches where no row is padded by more than this share of the width."""
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
        width = len(rows[batch[0]]) if batch else 0
        if width * (len(batch) + 1) > BATCH_TOKENS or len(rows[index]) < width * (1 - most_padding):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def padded(rows: Rows, width: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their mask."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width or lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


class BatchedEncoder:
    most_padding = 0.2

    def forward(self, rows: Rows, pad_to: int | None) -> np.ndarray:
        """One batch's hidden states, [batch, length, width]."""
        raise NotImplementedError

    def encode(self, rows: Rows, pad_to: int | None = None) -> list[np.ndarray]:
        states = {}
        for batch in sorted_batches(rows, self.most_padding):
            states.update(zip(batch, self.forward([rows[i] for i in batch], pad_to), strict=True))
        return [states[i][: len(row)] for i, row in enumerate(rows)]


class MeanEmbedder:
    """MiniLM's and MPNet's recipe around a peer's encoder: truncate, take the mean, normalise."""

    encoder_class: type

    def __init__(self, source: Path, folder: Path, dtype: str) -> None:
        self.encoder = self.encoder_class(source, folder, dtype)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        recipe = json.loads((folder / "sentence_bert_config.json").read_text())
        self.tokenizer.enable_truncation(recipe["max_seq_length"])

    def embed(self, texts: list[str]) -> np.ndarray:
        vectors = np.stack(self.means([encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def means(self, rows: Rows) -> list[np.ndarray]:
        means = {}
        for batch in sorted_batches(rows, self.encoder.most_padding):
            states = self.encoder.forward([rows[i] for i in batch], None)
            means.update((i, state[: len(rows[i])].mean(0)) for i, state in zip(batch, states, strict=True))
        return [means[i] for i in range(len(rows))]
