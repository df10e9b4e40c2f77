"""Filling an empty model from stored tensors, strictly."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxformers.checkpoints.names import Stored, plain_name
from jaxformers.checkpoints.quantized_files import CALIBRATED
from jaxformers.checkpoints.reading.new_weights import initial_value
from jaxformers.checkpoints.tensors import Tensor, in_memory, refuse_mismatches
from jaxformers.errors import CheckpointError
from jaxformers.models.architecture import Architecture
from jaxformers.models.model import Model
from jaxformers.models.placement import placer
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import QUANTIZED, Unread, check_dtype, in_storage_dtype, named_weights
from jaxformers.quantization.quantize import quantized_weights

_WEIGHT_TYPES = ("float64", "float32", "float16", "bfloat16", *CALIBRATED)


def by_plain_name(tensors: Iterable[Tensor], architecture: Architecture, source: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    read_whole = functools.lru_cache(maxsize=1)(lambda tensor: tensor.read())  # A weight's parts are read in a row.
    for whole in tensors:
        for name, tensor in _parts(plain_name(whole.name, architecture), whole, architecture, read_whole):
            if name in found:
                raise CheckpointError(f"{source} holds {name} twice, as {found[name].name} and {tensor.name}.")
            found[name] = tensor
    return found


def _parts(
    name: str, tensor: Tensor, architecture: Architecture, read_whole: Callable[[Tensor], Any]
) -> Iterator[tuple[str, Tensor]]:
    """The tensor itself, unless the architecture cuts it. One that cannot be cut is reported with the rest."""
    joined, parts = next(((joined, parts) for joined, parts in architecture.cuts.items() if joined in name), ("", ()))
    experts = tensor.shape[:1] if parts and "{}" in parts[0] else ()
    shape = tensor.shape[len(experts) :]
    if not (parts and shape) or shape[0] % len(parts):
        yield name, tensor
        return
    size = shape[0] // len(parts)
    for *expert, number in np.ndindex(*experts, len(parts)):
        place = (*expert, slice(number * size, (number + 1) * size))
        read = functools.partial(lambda place: np.array(read_whole(tensor)[place]), place)
        yield (
            name.replace(joined, parts[number].format(*expert)),
            Tensor(tensor.name, (size, *shape[1:]), tensor.dtype, read),
        )


def fill(
    model: Model,
    plan: Mapping[str, Stored],
    tensors: Mapping[str, Tensor],
    fresh: Mapping[str, Array],
    dtype: str,
    source: str,
) -> None:
    """Give every weight its value, once all of `tensors` are known to fit. Those in `fresh` are drawn anew.

    For int8 and int4, the float matrices that will be quantized are left `Unread`.
    """
    check_dtype(model.config, dtype)
    wanted = {
        name: shape for path, stored in plan.items() if path not in fresh for name, shape in stored.part_shapes.items()
    }
    absent = ARCHITECTURES[model.config.model_type].absent
    zeros = {name: in_memory(name, np.zeros(wanted[name], np.float32)) for name in wanted if re.fullmatch(absent, name)}
    tensors = {**zeros, **tensors}
    refuse_mismatches(
        source,
        missing=[name for name in wanted if name not in tensors],
        misshapen=[
            f"{tensor.name} is {tensor.dtype}{list(tensor.shape)}, not float{list(wanted[name])}"
            for name, tensor in tensors.items()
            if name in wanted and (tensor.shape != wanted[name] or tensor.dtype not in _WEIGHT_TYPES)
        ],
        unknown=[tensor.name for name, tensor in tensors.items() if name not in wanted],
    )
    place = placer(model)
    weights = named_weights(model)
    quantized = set(quantized_weights(model) if dtype in QUANTIZED else ())

    def read(path: str) -> Any:
        stored = plan[path]
        if path in fresh:
            value: Any = initial_value(model, path, stored.shape, fresh[path])
        else:
            value = stored.join([tensors[name].read() for name in stored.names])
        if isinstance(value, np.ndarray):
            # A 16-bit table that is on its way to int8 loses nothing by staying narrow.
            if not (path in quantized and value.itemsize == 2 and ".blocks." not in path):
                value = in_storage_dtype(" or ".join(stored.names), value, dtype)
            value = np.ascontiguousarray(value)
        return value

    # Largest first: the passing second copy of a big table is gone before the rest has arrived.
    for path, weight in sorted(weights.items(), key=lambda item: -item[1].get_value().size):
        if path in quantized and (path in fresh or tensors[plan[path].names[0]].dtype not in CALIBRATED):
            weight.set_value(Unread(plan[path].shape, functools.partial(read, path)))
        else:
            # Waiting keeps host copies from piling up behind transfers that have not finished.
            weight.set_value(jax.block_until_ready(place(path, read(path))))
