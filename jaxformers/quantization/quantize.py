"""`jf.quantize`."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxformers.batching.rows import Rows
from jaxformers.errors import InputError
from jaxformers.kernels.cpu.library import why_unavailable
from jaxformers.kernels.matrices.int8 import Int8Matrix, to_int8
from jaxformers.models.forward import (
    names_at_run,
)
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.placement import on_mesh, own_mesh, with_mesh
from jaxformers.models.weights import copy_model, named_weights
from jaxformers.quantization.calibration import Channels, added, calibration_rows, measure
from jaxformers.text.tokenizer import Tokenizer


def quantize(model: Model, calibration: Iterable[Any] | None = None, *, tokenizer: Tokenizer | None = None) -> Model:
    """An int8 copy of `model`, with the same forward pass.

    Args:
        calibration: Texts, or batches of ids, like those that the model will see; a thousand or two tokens
            are enough. The default is a short, varied text that comes with the package.
        tokenizer: Needed for texts, the default included.

    >>> name = "sentence-transformers/all-MiniLM-L6-v2"
    >>> jf.quantize(jf.load(name), tokenizer=jf.load_tokenizer(name)).dtype
    'int8'
    """
    if not isinstance(model, Model):
        raise InputError(f"quantize takes a model from jf.load, not {type(model).__name__}.")
    if model.dtype == "int8":
        raise InputError("This model is int8 already. To calibrate anew, start from its float weights.")
    rows = calibration_rows(calibration, tokenizer, model.config)
    with own_mesh(placed := with_mesh(model)):
        quantized = _quantize(placed, rows)
    warn_if_slow()
    return on_mesh(quantized, model.mesh)


def _quantize(model: Model, rows: Rows) -> Model:
    inputs = quantized_weights(model)
    measured = measure(model, rows, tuple(point for points in inputs.values() for point in points))
    for point, channels in measured.items():
        if not np.isfinite(channels.squares).all():
            raise InputError(f"{point} is not finite on the calibration data. Check the model's weights.")

    quantized = copy_model(model)
    # Largest first, while the fewest int8 matrices stand beside the float ones.
    for path, weight in sorted(named_weights(quantized).items(), key=lambda item: -item[1].get_value().size):
        value = weight.get_value()
        if path in inputs:
            own = [measured[point] for point in inputs[path]]
            matrix = _calibrated(value, functools.reduce(added, own) if own else None)
            weight.set_value(jax.block_until_ready(matrix))
        else:
            weight.set_value(value.astype(np.float32))
    return quantized


def quantized_weights(model: Model) -> dict[str, list[str]]:
    """The matrices that become int8, each with the activations that it multiplies.

    Position tables and the small products of heads stay float32: they are few, and every output
    depends on them directly.
    """
    inputs: dict[str, list[str]] = {
        path: names_at_run(model, path.removesuffix("weight") + "input")
        for path, weight in named_weights(model).items()
        if path.startswith("backbone.blocks.") and path.endswith(".weight") and weight.get_value().ndim == 2
    }
    inputs["backbone.words.weight"] = []
    if isinstance(model.head, LanguageHead):
        inputs["backbone.words.weight" if model.head.decoder is None else "head.decoder.weight"] = ["head.features"]
    return inputs


def _calibrated(weight: jax.Array, channels: Channels | None) -> Int8Matrix:
    if channels is None:
        return to_int8(weight, np.zeros(weight.shape[1], np.float32), np.ones(weight.shape[1], np.float32))
    mean = channels.total / channels.tokens
    spread = np.sqrt(np.maximum(channels.squares / channels.tokens - mean**2, 0))
    # SmoothQuant's even split, on root mean squares: after the rotation those, not peaks, set the error.
    # A channel that was quiet in calibration may not be so later, so its gain is limited.
    gain = np.sqrt(_floored(np.asarray(_column_sizes(weight)), 1e-4) / _floored(spread, 0.1))
    return to_int8(weight, mean.astype(np.float32), gain.astype(np.float32))


@jax.jit
def _column_sizes(weight: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(weight.astype(jnp.float32)).mean(0))


def _floored(sizes: np.ndarray, share_of_median: float) -> np.ndarray:
    return np.maximum(sizes, share_of_median * np.median(sizes[sizes > 0])) if sizes.any() else np.ones_like(sizes)


@functools.cache
def warn_if_slow() -> None:
    if jax.default_backend() == "cpu" and (reason := why_unavailable()):
        warnings.warn(f"On a CPU, int8 is slower than float32 without the native kernels: {reason}.", stacklevel=3)
