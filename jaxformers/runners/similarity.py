"""sentence-transformers' measures of how close two vectors are."""

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxformers.errors import InputError, check_choice


def similarities(
    a: Float[ArrayLike, "a width"], b: Float[ArrayLike, "b width"], measure: str
) -> Float[np.ndarray, "a b"]:
    """A distance counts as negative. A single vector counts as one row."""
    check_choice("The recipe's similarity_fn_name", measure, ("cosine", "dot", "dot_product", "euclidean", "manhattan"))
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


def _vectors(given: ArrayLike) -> np.ndarray:
    vectors = np.atleast_2d(given)
    if vectors.ndim != 2 or vectors.dtype.kind in "OSU":
        raise InputError(f"similarity takes vectors from embed, not {vectors.dtype}{list(vectors.shape)}.")
    return vectors.astype(np.float32, copy=False)
