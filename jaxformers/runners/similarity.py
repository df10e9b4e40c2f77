"""sentence-transformers' measures of how close two vectors are."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.errors import InputError, check_choice


def similarities(a: Any, b: Any, measure: str) -> Float[np.ndarray, "a b"]:
    """A distance counts as negative. A single vector counts as one row."""
    check_choice("The recipe's similarity_fn_name", measure, ("cosine", "dot", "dot_product", "euclidean", "manhattan"))
    if measure.startswith("dot") and all(hasattr(one, "toarray") for one in (a, b)) and a.shape[-1] == b.shape[-1]:
        return (a.reshape(-1, a.shape[-1]) @ b.reshape(-1, b.shape[-1]).T).toarray()
    left, right = _vectors(a), _vectors(b)
    if left.shape[1] != right.shape[1]:
        raise InputError(f"The vectors have {left.shape[1]} and {right.shape[1]} dimensions. Make them equal.")
    if measure == "cosine":
        left, right = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in (left, right))
    if measure in ("cosine", "dot", "dot_product"):
        return left @ right.T
    result = np.empty((len(left), len(right)), np.float32)
    for index, vector in enumerate(left):  # A row at a time, since all the differences would not fit.
        result[index] = -np.linalg.norm(right - vector, 1 if measure == "manhattan" else 2, axis=1)
    return result


def max_sim(queries: Any, documents: Any, is_mean: bool) -> Float[np.ndarray, "queries documents"]:
    """Each of a query's vectors takes its closest in the document. One array of vectors counts as one text."""
    left, right = ([_vectors(one) for one in ([x] if getattr(x, "ndim", 3) == 2 else x)] for x in (queries, documents))
    if len({vectors.shape[1] for vectors in (*left, *right)}) > 1:
        raise InputError("The vectors differ in their dimensions. Make them equal.")
    result = np.zeros((len(left), len(right)), np.float32)
    if left:
        joined, lengths = np.concatenate(left), np.array(list(map(len, left)))
        owners = np.repeat(np.arange(len(left)), lengths)
        for column, vectors in enumerate(right):
            best = (joined @ vectors.T).max(1, initial=-np.inf)
            result[:, column] = np.bincount(owners, best, len(left)) / (np.maximum(lengths, 1) if is_mean else 1)
    return result


def _vectors(given: Any) -> np.ndarray:
    vectors = np.atleast_2d(given.toarray() if hasattr(given, "toarray") else given)
    if vectors.ndim != 2 or vectors.dtype.kind in "OSU":
        raise InputError(f"similarity takes vectors from embed, not {vectors.dtype}{list(vectors.shape)}.")
    return vectors.astype(np.float32, copy=False)
