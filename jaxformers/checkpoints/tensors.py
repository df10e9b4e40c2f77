"""The tensors in a checkpoint's files: listed at once, read one at a time."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles

DTYPE_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}
_SHOWN = 12


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Any]


def in_memory(name: str, array: np.ndarray) -> Tensor:
    return Tensor(name, array.shape, array.dtype.name, lambda: array)


def damaged(path: Path, reason: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged or cut short ({reason}). Download or copy it again.")


def read_safetensors(files: ModelFiles, file: str) -> list[Tensor]:
    path = files.path(file)
    try:
        # Mapping the file, which is the default, would count each weight twice towards peak memory.
        opened: Any = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise damaged(path, error) from None

    def describe(name: str) -> Tensor:
        view = opened.get_slice(name)
        dtype = DTYPE_NAMES.get(view.get_dtype(), view.get_dtype())
        return Tensor(name, tuple(view.get_shape()), dtype, functools.partial(opened.get_tensor, name))

    return list(map(describe, opened.keys()))


def write_safetensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    try:
        # safetensors writes an array's memory as it lies, which would scramble a transposed one.
        save_file({name: np.asarray(value, order="C") for name, value in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Could not write {path.name}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # It comes out readable by its owner alone.


def refuse_mismatches(source: str, **problems: list[str]) -> None:
    """Raise one error that lists every kind of mismatch."""
    lines = [
        f"{len(names)} {kind}: {'; '.join(names[:_SHOWN])}" + ("; ..." if len(names) > _SHOWN else "")
        for kind, names in problems.items()
        if names
    ]
    if lines:
        raise CheckpointError("\n  ".join([f"The tensors of {source} do not match its config.", *lines]))
