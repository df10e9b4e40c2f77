"""Weights that no checkpoint holds: drawing them, and fitting a checkpoint to a config that a user has resized."""

import functools
import re
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array

from jaxformers.checkpoints.names import Stored
from jaxformers.checkpoints.tensors import Tensor
from jaxformers.models.forward import stacks
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES

_BY_WORD = ("backbone.words.weight", "head.decoder.weight", "head.bias")


def initial_value(model: Model, path: str, shape: tuple[int, ...], key: Array) -> np.ndarray:
    """As transformers starts that weight."""
    if len(shape) < 2:
        *way, name = path.split(".")
        module: Any = functools.reduce(
            lambda parent, step: parent[int(step)] if step.isdigit() else getattr(parent, step), way, cast(Any, model)
        )
        own = module.initial(name, shape, key) if hasattr(module, "initial") else None
        return np.zeros(shape, np.float32) if own is None else own
    spread, cutoff, zero_row, mean = ARCHITECTURES[model.config.model_type].draw(model.config, path)
    if cutoff is None:
        drawn = jax.random.normal(key, shape, np.float32)
    else:
        drawn = jax.random.truncated_normal(key, -cutoff, cutoff, shape, np.float32)
    value = np.asarray(drawn) * np.float32(spread) + np.float32(mean)
    if zero_row is not None and -1 <= zero_row < len(value):
        value[zero_row] = 0
    return value


def with_more_words(
    model: Model, tensors: Mapping[str, Tensor], plan: Mapping[str, Stored], key: Array
) -> dict[str, Tensor]:
    """Each tensor that has an entry for every word gains new ones, up to the config's vocabulary."""

    def grown(tensor: Tensor, path: str, key: Array) -> Tensor:
        def read() -> np.ndarray:
            value = initial_value(model, path, plan[path].shape, key)
            value[: tensor.shape[0]] = tensor.read()
            return value

        return Tensor(tensor.name, plan[path].shape, tensor.dtype, read)

    result = dict(tensors)
    for index, path in enumerate(_BY_WORD):
        tensor = tensors.get(plan[path].names[0]) if path in plan else None
        if tensor is None or "float" not in tensor.dtype or tensor.shape[1:] != plan[path].shape[1:]:
            continue
        if tensor.shape < plan[path].shape:
            # Numbered past every weight of a model, since a new head's take their numbers from the same key.
            result[plan[path].names[0]] = grown(tensor, path, jax.random.fold_in(key, len(plan) + index))
    return result


def without_later_blocks(model: Model, tensors: Mapping[str, Tensor], saved: bool) -> dict[str, Tensor]:
    """Leave out the tensors of the blocks that come after the model's own."""
    architecture, kept = ARCHITECTURES[model.config.model_type], dict(tensors)
    for owner, stack in stacks(model).items():
        names = architecture.decoder.names if owner == "decoder" and architecture.decoder else architecture.names
        before_number = f"{owner}.blocks." if saved else str(names["blocks.{}.attention.out"]).partition("{}")[0]
        for name in tensors:
            found = re.match(re.escape(before_number) + r"(\d+)\.", name)
            if found and int(found[1]) >= len(stack.blocks):
                del kept[name]
    return kept
