"""Judging an engine's answer against PyTorch's in float32.

A float32 answer has to match. A lower precision's distance is reported, and only nonsense fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.corpus import Corpus, tokenizer

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    answer: Any
    reference: Any
    exact: bool
    model: str
    corpus: Corpus


@dataclass(frozen=True)
class Verdict:
    passed: bool
    note: str
    value: float | None = None  # for the chart: one minus the mean cosine, or the perplexity


def vectors(c: Comparison, scale: float = 1) -> Verdict:
    """Hidden states or embeddings, vector by vector."""
    if _shapes(c.answer) != _shapes(c.reference):
        return Verdict(False, "wrong shapes")
    got, want = np.vstack(c.answer), np.vstack(c.reference)
    cosine = _cosine(got.astype(np.float64), want.astype(np.float64))
    distance = float(1 - cosine.mean())
    if c.exact:
        error = float(np.abs(got - want).max())
        return Verdict(
            error <= TOLERANCE * scale, f"error {error:.0e}" + f" in values up to {scale:.0f}" * (scale > 1), distance
        )
    note = f"cosine {cosine.mean():.4f}, worst {cosine.min():.2f}, {(cosine > 0.98).mean():.2%} above 0.98"
    return Verdict(bool(cosine.mean() > 0.5), note, distance)


def scaled_vectors(c: Comparison) -> Verdict:
    """For a model in which PyTorch's own float32 is further than the tolerance from float64."""
    return vectors(c, float(np.abs(np.vstack(c.reference)).max()))


def spearman(c: Comparison) -> Verdict:
    """Embeddings of consecutive pairs, by how their cosines rank against the corpus' scores."""
    similarity = _cosine(c.answer[0::2], c.answer[1::2])
    correlation = np.corrcoef(_ranks(similarity), _ranks(np.array(c.corpus.pair_scores)))[0, 1]
    closeness = vectors(c)
    return Verdict(closeness.passed, f"Spearman {correlation:.4f}, {closeness.note}")


def perplexity(c: Comparison) -> Verdict:
    if _shapes(c.answer) != _shapes(c.reference):
        return Verdict(False, "wrong shapes")
    got, want = np.concatenate(c.answer), np.concatenate(c.reference)
    value, ideal = (float(np.exp(-x.mean(dtype=np.float64))) for x in (got, want))
    passed = np.abs(got - want).max() <= TOLERANCE if c.exact else value < 100 * ideal
    return Verdict(bool(passed), f"perplexity {value:.2f} ({value / ideal - 1:+.2%})", value)


def lengths(c: Comparison) -> Verdict:
    """Sampled tokens: the draws differ, but the amount of work must not."""
    passed = _shapes(c.answer) == _shapes(c.reference)
    return Verdict(passed, "right length" if passed else "wrong length")


def tokens(c: Comparison) -> Verdict:
    if not (verdict := lengths(c)).passed:
        return verdict
    if c.answer == c.reference:
        return Verdict(True, "same tokens")
    shared = [_shared(got, want) for got, want in zip(c.answer, c.reference, strict=True)]
    # Rounding can turn one row aside at its first token, but not every row of a batch.
    sensible = any(shared) or len(shared) == 1
    note = f"first {np.mean(shared):.3g} of {len(c.answer[0])} tokens agree"
    return Verdict(sensible and not c.exact, note)


def translations(c: Comparison) -> Verdict:
    """Rows that end by themselves. Engines rank finished beams in slightly different ways, so a few may differ."""
    same = sum(got == want for got, want in zip(c.answer, c.reference, strict=True))
    got, want = (sum(map(len, rows)) for rows in (c.answer, c.reference))
    passed = same >= 0.9 * len(c.reference) if c.exact else same > 0
    return Verdict(passed, f"{same} of {len(c.reference)} the same, in {got / want:.0%} of the tokens")


def text(c: Comparison) -> Verdict:
    """Streamed text, against the reference's one row of tokens."""
    want = tokenizer(c.model).decode(c.reference[0], skip_special_tokens=True)
    if c.answer == want:
        return Verdict(True, "same text")
    return Verdict(bool(c.answer) and not c.exact, f"first {_shared(c.answer, want)} characters agree")


def labels(c: Comparison) -> Verdict:
    """Each text's label and its score."""
    pairs = list(zip(c.answer, c.reference, strict=True))
    same = float(np.mean([got[0] == want[0] for got, want in pairs]))
    if not c.exact:
        return Verdict(same > 0.75, f"{same:.1%} of labels agree")
    error = max(abs(got[1] - want[1]) for got, want in pairs)
    return Verdict(same == 1 and error <= TOLERANCE, f"{same:.1%} of labels agree, error {error:.0e}")


def ranking(c: Comparison) -> Verdict:
    """Scores by document index."""
    if c.answer.keys() != c.reference.keys():
        return Verdict(False, "wrong documents")
    got, want = (np.array([scores[i] for i in c.reference]) for scores in (c.answer, c.reference))
    if c.exact:
        error = float(np.abs(got - want).max())
        return Verdict(error <= TOLERANCE, f"error {error:.0e}")
    correlation = float(np.corrcoef(_ranks(got), _ranks(want))[0, 1])
    return Verdict(correlation > 0.5, f"rank correlation {correlation:.4f}")


def _shapes(rows: Sequence) -> list[tuple[int, ...]]:
    return [np.shape(row) for row in rows]


def _shared(a: Sequence, b: Sequence) -> int:
    """The length of the common start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ranks, with ties sharing their mean."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[group]
