"""The forms that a weight matrix can take, behind one protocol."""

from jaxtyping import Array, Float

from jaxformers.kernels.matrices.base import Matrix
from jaxformers.kernels.matrices.floats import FloatMatrix

__all__ = ["Matrix", "Weight", "as_matrix"]

Weight = Float[Array, "outputs inputs"] | Matrix
"""What a model holds: a plain array, or a quantized matrix."""


def as_matrix(weight: Weight) -> Matrix:
    return weight if isinstance(weight, Matrix) else FloatMatrix(weight)
