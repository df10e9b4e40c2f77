"""`jf.quantize`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxformers.errors import InputError, check_choice, warn_caller
from jaxformers.kernels.cpu.library import why_unavailable
from jaxformers.kernels.matrices.int8 import Int8Matrix, to_int8
from jaxformers.kernels.matrices.quantized import by_rows
from jaxformers.layers.stack import Stack
from jaxformers.models.forward import stacks
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model, image_tower, with_vision
from jaxformers.models.placement import on_mesh, own_mesh, placer, with_mesh
from jaxformers.models.weights import QUANTIZED, Unread, copy_model, is_quantized, named_weights
from jaxformers.progress import progress
from jaxformers.quantization.calibration import Calibration, Channels, added, calibration_samples, with_media
from jaxformers.quantization.flows import Samples, matrices_of
from jaxformers.quantization.narrowing import narrowed
from jaxformers.text.tokenizer import Tokenizer


def quantize(
    model: Model, calibration: Iterable[Any] | None = None, *, tokenizer: Tokenizer | None = None, dtype: str = "int8"
) -> Model:
    """A quantized copy of `model`, with the same forward pass.

    Args:
        calibration: Texts, or batches of ids, like those that the model will see; a thousand or two tokens
            are enough. The default is a short, varied text that comes with the package. For images and sound,
            give what `jf.load_processor` returns. Their default is made up.
        tokenizer: Needed for texts, the default included.
        dtype: "int8", or "int4", which is meant for decoders and takes minutes.

    >>> name = "sentence-transformers/all-MiniLM-L6-v2"
    >>> jf.quantize(jf.load(name), tokenizer=jf.load_tokenizer(name)).dtype
    'int8'
    """
    if not isinstance(model, Model):
        raise InputError(f"quantize takes a model from jf.load, not {type(model).__name__}.")
    check_choice("dtype", dtype, QUANTIZED)
    if model.dtype in (dtype, "int4"):
        raise InputError(f"This model is {model.dtype} already. To calibrate anew, start from its float weights.")
    return quantize_on(model, calibration_samples(calibration, tokenizer, model), dtype)


def quantize_on(model: Model, samples: Samples, dtype: str) -> Model:
    if model.vision is not None:
        tower = quantize_on(image_tower(model), samples._replace(rows=None), dtype)
        return with_vision(quantize_on(with_vision(model, None), samples, dtype), tower)
    samples = with_media(samples, model)
    with own_mesh(quantized := with_mesh(model)):
        if not is_quantized(quantized):
            quantized = with_mesh(_to_int8(quantized, samples))
        if dtype == "int4":
            quantized = narrowed(quantized, samples)
    warn_if_slow()
    return on_mesh(quantized, model.mesh)


def _to_int8(model: Model, samples: Samples) -> Model:
    model = copy_model(model)
    matrices, place = quantized_weights(model), placer(model)

    def read(path: str) -> nnx.Param:
        if isinstance(value := matrices[path].get_value(), Unread):
            matrices[path].set_value(place(path, value.read()))
        return matrices[path]

    tables = {path: read(path) for path in matrices if ".blocks." not in path}
    calibration = Calibration(model, samples)
    with progress(sum(len(stack.spec.schedule) for stack in stacks(model).values()), "block", "Calibrating") as advance:
        for name, stack in stacks(model).items():
            if stack is model.decoder:
                calibration.begin_decoder()
            _quantize_blocks(name, stack, calibration, read, advance)

    scoring = None
    if isinstance(model.head, LanguageHead):
        scoring = "backbone.words.weight" if model.head.decoder is None else "head.decoder.weight"
    for path, table in tables.items():
        table.set_value(_calibrated(table.get_value(), calibration.run_head() if path == scoring else None, path))
    for path, weight in named_weights(model).items():
        if path not in matrices:
            weight.set_value(weight.get_value().astype(np.float32))
    return model


def _quantize_blocks(
    name: str,
    stack: Stack,
    calibration: Calibration,
    read: Callable[[str], nnx.Param],
    advance: Callable[[int], object],
) -> None:
    """Each block is read when it first runs, and quantized once it has run for the last time."""
    schedule = stack.spec.schedule
    totals: dict[int, dict[str, Channels]] = {}
    for step, index in enumerate(schedule):
        block = stack.blocks[index]
        matrices = {
            path.removesuffix("weight") + "input": read(f"{name}.blocks.{index}.{path}") for path in matrices_of(block)
        }
        measured = calibration.run_block(block, tuple(matrices))
        totals[index] = added(totals[index], measured) if index in totals else measured
        if index not in schedule[step + 1 :]:
            for point, weight in matrices.items():
                weight.set_value(_calibrated(weight.get_value(), totals[index][point], f"{name}.blocks.{step}.{point}"))
        advance(1)


def quantized_weights(model: Model) -> dict[str, nnx.Param]:
    """Position tables and the small products of heads stay float32: they are few, and every output depends on them."""
    chosen = {
        "backbone.words.weight",
        "head.decoder.weight",
        *(path for path in matrices_of(model) if ".blocks." in path),
    }
    return {path: weight for path, weight in named_weights(model).items() if path in chosen}


def _calibrated(weight: jax.Array, channels: Channels | None, name: str) -> Int8Matrix:
    if channels is None:
        return to_int8(weight, np.zeros(weight.shape[1], np.float32), np.ones(weight.shape[1], np.float32))
    if not np.isfinite(channels.squares).all():
        raise InputError(f"{name} is not finite on the calibration data. Check the model's weights.")
    mean = channels.total / channels.tokens
    spread = np.sqrt(np.maximum(channels.squares / channels.tokens - mean**2, 0))
    # SmoothQuant's even split, on root mean squares: after the rotation those, not peaks, set the error.
    # A channel that was quiet in calibration may not be so later, so its gain is limited.
    gain = np.sqrt(_floored(np.asarray(_column_sizes(weight)), 1e-4) / _floored(spread, 0.1))
    return jax.block_until_ready(to_int8(weight, mean.astype(np.float32), gain.astype(np.float32)))


@jax.jit
def _column_sizes(weight: jax.Array) -> jax.Array:
    return jnp.sqrt(by_rows(lambda rows: jnp.square(rows).sum(0), weight).sum(0) / len(weight))


def _floored(sizes: np.ndarray, share_of_median: float) -> np.ndarray:
    return np.maximum(sizes, share_of_median * np.median(sizes[sizes > 0])) if sizes.any() else np.ones_like(sizes)


@functools.cache
def warn_if_slow() -> None:
    if jax.default_backend() == "cpu" and (reason := why_unavailable()):
        warn_caller(f"On a CPU, int8 is slower than float32 without the native kernels: {reason}.")
