"""From int8 to int4, for the matrices that can bear it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.errors import InputError
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.placement import placer
from jaxformers.models.weights import named_weights, with_weights
from jaxformers.progress import progress, waiting
from jaxformers.quantization.continuations import with_continuations
from jaxformers.quantization.flows import Samples, matrices_of
from jaxformers.quantization.gptq import to_int4
from jaxformers.quantization.sensitivity import Sensitivity, in_floats, sensitivities

_DAMPING = 0.1
_HARMLESS_DIVERGENCE = 0.025
_MOST_BYTES_FORGONE = 0.2


class _Candidate(NamedTuple):
    path: str
    matrix: Int4Matrix
    harm: float
    """The KL divergence that it is expected to add, for each token."""
    saved_bytes: int


def narrowed(model: Model, samples: Samples) -> Model:
    """The int8 `model` with its blocks' matrices in int4, but for those where that does most harm for each byte."""
    weights = {path: weight.get_value() for path, weight in named_weights(model).items()}
    with waiting("Making texts to calibrate on"):
        samples, candidates = samples._replace(rows=samples.rows and with_continuations(model, samples.rows)), []
    tokens = len(samples.media) * model.config.max_length if samples.rows is None else len(samples.rows.ids)
    count = sum(".blocks." in path for path in matrices_of(model))
    with progress(count, "matrix", "Calibrating int4") as advance:
        for path, sensitivity in sensitivities(model, samples):
            matrix, harm = _narrow(weights[path], sensitivity)
            if not jnp.isfinite(harm):
                raise InputError(f"{path} has no finite slopes on the calibration data. Check the model's weights.")
            saved_bytes = weights[path].nbytes - matrix.nbytes
            candidates.append(_Candidate(path, matrix, float(harm) / tokens, saved_bytes))
            advance(1)
    # Without a language head, harms can be ranked but have no unit.
    harmless = _HARMLESS_DIVERGENCE if isinstance(model.head, LanguageHead) else 0
    place = placer(model)
    return with_weights(model, {one.path: place(one.path, one.matrix) for one in _chosen(candidates, harmless)})


def _chosen(candidates: list[_Candidate], harmless: float) -> Iterator[_Candidate]:
    """The worst are left out, until what remains is harmless or there is no more room."""
    harm = sum(candidate.harm for candidate in candidates)
    room = _MOST_BYTES_FORGONE * sum(candidate.saved_bytes for candidate in candidates)
    for candidate in sorted(candidates, key=lambda candidate: -candidate.harm / candidate.saved_bytes):
        if harm > harmless and candidate.saved_bytes <= room:
            harm, room = harm - candidate.harm, room - candidate.saved_bytes
        else:
            yield candidate


@jax.jit
def _narrow(matrix: Int8Matrix, sensitivity: Sensitivity) -> tuple[Int4Matrix, Float[Array, ""]]:
    """The matrix, and its harm over all tokens."""
    slopes = sensitivity.squared_slopes
    shares = slopes / jnp.maximum(slopes.sum(), 1e-30)
    narrow, variances = to_int4(in_floats(matrix), matrix.center, matrix.gain, sensitivity.moments, _DAMPING)
    return dataclasses.replace(narrow, offset=matrix.offset), (variances * shares).sum() / 2
