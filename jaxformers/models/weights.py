"""A model's weights by name, and their type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxformers.errors import CheckpointError, InputError
from jaxformers.kernels.checks import is_traced
from jaxformers.kernels.matrices import Matrix
from jaxformers.layers.context import module_name
from jaxformers.models.config import Config
from jaxformers.models.model import Model
from jaxformers.models.parts import telling_matrix
from jaxformers.models.registry import ARCHITECTURES

QUANTIZED = ("int8", "int4")
DTYPES = ("float32", "bfloat16", "float16", *QUANTIZED)
_FLOAT16_OVERFLOW = 65520  # The least number that rounds to infinity.
_Module = TypeVar("_Module", bound=nnx.Module)


@dataclass(frozen=True)
class Unread:
    """Stands for a matrix that stays in its file until it is quantized."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    dtype = np.dtype("float32")


def named_weights(model: nnx.Module) -> dict[str, nnx.Param]:
    """Each weight under its dotted path, such as `backbone.blocks.0.attention.qkv.bias`."""
    return {
        module_name((*path, name)): value
        for path, module in nnx.iter_modules(model)
        for name, value in vars(module).items()
        if isinstance(value, nnx.Param)
    }


def copy_model(model: _Module) -> _Module:
    """New modules around the same arrays, to be edited without touching `model`."""
    return jax.tree.map(lambda leaf: leaf, model)


def with_weights(model: _Module, values: Mapping[str, Any]) -> _Module:
    """A copy of `model` with other values for the named weights."""
    model = copy_model(model)
    weights = named_weights(model)
    for path, value in values.items():
        weights[path].set_value(value)
    return model


def is_quantized(model: Model) -> bool:
    return isinstance(telling_matrix(model), Matrix)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Expected a model from jf.load, not {type(model).__name__}.")


def check_key(key: Any) -> None:
    if not isinstance(key, jax.Array):
        raise InputError(f"key={key!r} is not a random key. Give one such as jax.random.key(0).")


def storage_dtype(weight: Any, dtype: str) -> np.dtype:
    """Matrices take a float model's type. Biases and norms are too small to be worth rounding."""
    return jnp.dtype(dtype if len(weight.shape) == 2 and dtype not in QUANTIZED else "float32")


def in_storage_dtype(path: str, weight: Any, dtype: str) -> Any:
    """A NumPy or JAX array in the type that it is kept in. Refuses one that float16 cannot hold."""
    wanted = storage_dtype(weight, dtype)
    if wanted == np.float16 and weight.dtype != wanted and not is_traced(weight):
        magnitudes = np.abs(np.asarray(weight, np.float32))
        largest = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        if largest >= _FLOAT16_OVERFLOW:
            raise CheckpointError(
                f"{path} holds a value of size {largest:.6g}, but float16 ends at 65504. Use bfloat16 or float32."
            )
    return weight.astype(wanted, copy=False)


def check_dtype(config: Config, dtype: str) -> None:
    if dtype == "float16" and ARCHITECTURES[config.model_type].overflows_float16:
        raise InputError(f"The activations of a {config.model_type} model overflow float16. Use bfloat16.")


def cast(model: Model, dtype: str) -> Model:
    check_dtype(model.config, dtype)
    weights = named_weights(model)
    return with_weights(model, {path: in_storage_dtype(path, weights[path].get_value(), dtype) for path in weights})
