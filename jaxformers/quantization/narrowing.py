"""From int8 to int4, for the matrices that can bear it."""

import dataclasses
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.batching.rows import Rows
from jaxformers.errors import InputError
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.models.model import Model
from jaxformers.models.placement import placer
from jaxformers.models.weights import named_weights, with_weights
from jaxformers.quantization.continuations import with_continuations
from jaxformers.quantization.gptq import to_int4
from jaxformers.quantization.sensitivity import Sensitivity, sensitivities

_DAMPING = float(os.environ.get("DAMPING", 0.1))
REGAIN = float(os.environ.get("REGAIN", 0))
_BITS = 5.7
_MOST_KEPT = 0.25


class _Candidate(NamedTuple):
    path: str
    matrix: Int4Matrix
    harm: float
    saved_bytes: int


def narrowed(model: Model, rows: Rows) -> Model:
    """The int8 `model` with its blocks' matrices in int4, but for those where that does most harm for each byte."""
    weights = {path: weight.get_value() for path, weight in named_weights(model).items()}
    candidates = []
    for path, sensitivity in sensitivities(model, with_continuations(model, rows)):
        matrix, harm = _narrow(weights[path], sensitivity)
        if not jnp.isfinite(harm):
            raise InputError(f"{path} has no finite slopes on the calibration data. Check the model's weights.")
        candidates.append(_Candidate(path, matrix, float(harm), weights[path].nbytes - matrix.nbytes))

    matrices = [weight for weight in weights.values() if isinstance(weight, Int8Matrix)]
    excess = sum(matrix.nbytes - matrix.shape[0] * matrix.shape[1] * _BITS / 8 for matrix in matrices)
    kept_share = min(1 - excess / sum(candidate.saved_bytes for candidate in candidates), _MOST_KEPT)
    place, chosen = placer(model), {}
    for stack in ("backbone.", "decoder."):
        own = [candidate for candidate in candidates if candidate.path.startswith(stack)]
        room = kept_share * sum(candidate.saved_bytes for candidate in own)
        for candidate in sorted(own, key=lambda candidate: -candidate.harm / candidate.saved_bytes):
            if candidate.saved_bytes <= room:
                room -= candidate.saved_bytes
            else:
                chosen[candidate.path] = place(candidate.path, candidate.matrix)
    return with_weights(model, chosen)


@jax.jit
def _narrow(matrix: Int8Matrix, sensitivity: Sensitivity, damping=_DAMPING, regain=REGAIN) -> tuple[Int4Matrix, Float[Array, ""]]:
    """The harm is twice the KL divergence that the rounding is expected to add, summed over tokens."""
    weight = matrix.take_rows(jnp.arange(matrix.shape[0]))
    slopes = sensitivity.squared_slopes
    shares = slopes / jnp.maximum(slopes.sum(), 1e-30)
    spread = jnp.sqrt(jnp.diag(sensitivity.moments))
    sizes = jnp.sqrt(shares @ jnp.square(weight))
    gain = jnp.sqrt(jnp.maximum(sizes, 1e-4 * jnp.median(sizes)) / jnp.maximum(spread, 0.1 * jnp.median(spread)))
    gain = matrix.gain ** (1 - regain) * gain ** regain
    narrow, variances = to_int4(weight, matrix.center, gain, sensitivity.moments, damping)
    return dataclasses.replace(narrow, offset=matrix.offset), (variances * shares).sum()
