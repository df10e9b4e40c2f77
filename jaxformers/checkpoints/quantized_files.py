"""Quantized matrices in a safetensors file, laid out so that a CPU can compute from the file's own pages."""

import dataclasses
import functools
import json
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.checkpoints.tensors import DTYPE_NAMES, Tensor, read_safetensors, refuse_mismatches
from jaxformers.hub.sources import ModelFiles
from jaxformers.kernels.matrices import as_matrix
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.kernels.matrices.quantized import QuantizedMatrix

CALIBRATED = {"calibrated int8": "int8", "calibrated int4": "int4"}
"""The `dtype` of a tensor that is read as a quantized matrix, and that of the matrix."""
_PARTS = tuple(field.name for field in dataclasses.fields(QuantizedMatrix))
_ALIGNMENT = 64  # JAX copies an array that starts anywhere else.
_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def write_weights(path: Path, weights: Mapping[str, Any]) -> None:
    """Written here, since the safetensors library cannot align a tensor."""
    named = {name + end: part for name, weight in weights.items() for end, part in as_matrix(weight).tensors().items()}
    # The format allows no gaps, so those of odd sizes go last.
    order = sorted(named, key=lambda name: (named[name].nbytes % _ALIGNMENT > 0, -named[name].dtype.itemsize, name))
    header, end = {}, 0
    for name in order:
        tensor = named[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    try:
        with path.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.writelines(np.asarray(named[name]).ravel().view(np.uint8).data for name in order)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path.name}: {error.strerror}") from None


def read_weights(files: ModelFiles, file: str, *, maps: bool) -> dict[str, Tensor]:
    """The parts of each quantized matrix come as one tensor, once they are known to fit together.

    `maps` is only for a cache's file, which is never written into. Copying over a mapped file would change the
    model's answers, or kill the process.
    """
    named = {tensor.name: tensor for tensor in read_safetensors(files, file)}
    paths = [name.removesuffix(".values") for name in named if name.endswith(".values")]
    if not paths:
        return named
    read = _MappedFile(files.path(file)).read if maps else lambda tensor: tensor.read()
    for path in paths:
        refuse_mismatches(files.name, missing=[name for part in _PARTS if (name := f"{path}.{part}") not in named])
        parts = {part: named.pop(f"{path}.{part}") for part in _PARTS}
        kind = Int4Matrix if parts["scales"].dtype == "bfloat16" else Int8Matrix
        shape = (int(np.prod(parts["offset"].shape)), int(np.prod(parts["center"].shape)))
        expected = kind.layout(max(shape[0], 1), max(shape[1], 1))
        refuse_mismatches(
            files.name,
            misshapen=[
                f"{t.name} is {t.dtype}{list(t.shape)}, not {expected[part].dtype}{list(expected[part].shape)}"
                for part, t in parts.items()
                if (t.shape, t.dtype) != (expected[part].shape, str(expected[part].dtype))
            ],
        )
        named[path] = Tensor(path, shape, f"calibrated {kind.dtype}", functools.partial(_matrix, kind, parts, read))
    return named


class _MappedFile:
    """For a file that the safetensors library has found sound."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            self._memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        self._start = 8 + int.from_bytes(self._memory[:8], "little")
        self._header = json.loads(self._memory[8 : self._start])

    def read(self, tensor: Tensor) -> np.ndarray:
        start, end = (self._start + offset for offset in self._header[tensor.name]["data_offsets"])
        if start % _ALIGNMENT:  # As in older files. Mapped and then copied, it would count twice towards peak memory.
            return tensor.read()
        return np.frombuffer(self._memory, np.uint8, end - start, start).view(tensor.dtype).reshape(tensor.shape)


def _matrix(kind: type[QuantizedMatrix], parts: Mapping[str, Tensor], read: Callable[[Tensor], Any]) -> QuantizedMatrix:
    arrays: dict[str, Any] = {part: read(tensor) for part, tensor in parts.items()}
    return kind(**arrays)
