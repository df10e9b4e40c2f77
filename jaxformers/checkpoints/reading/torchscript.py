"""The weights in a file from `torch.jit.save`, or in a `state_dict` from `torch.save`, without PyTorch.

Either is a zip archive: `data.pkl` describes the modules and their tensors, and `data/` holds the numbers.
The traced code beside them is never read.
"""

import functools
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxformers.checkpoints.reading.pickles import Call, describe_pickle
from jaxformers.checkpoints.tensors import Tensor, damaged
from jaxformers.errors import CheckpointError

_STORAGES = {
    f"torch.{name}Storage": np.dtype(dtype)
    for name, dtype in {
        "Double": np.float64,
        "Float": np.float32,
        "Half": np.float16,
        "BFloat16": ml_dtypes.bfloat16,
        "Long": np.int64,
        "Int": np.int32,
        "Byte": np.uint8,
        "Bool": np.bool_,
    }.items()
}
_TENSOR, _MODULE = "torch._utils._rebuild_tensor_v2", "__torch__."
_DATA = (_TENSOR, "collections.OrderedDict", "torch.device", *_STORAGES)
_TRANSFORMERS = re.compile(r"__torch__\.transformers(?:\.models\.(?P<family>\w+)|_modules)\.")
_WHOLE_MODEL = re.compile(r"Model$|Model[A-Z]|For[A-Z]")
# A trace holds these buffers, which follow from the config and which a state_dict leaves out.
_DERIVED = re.compile(
    r"(^|\.)(position_ids|token_type_ids|\w*inv_freq|embed_scale|pos_encoding|embed_positions\.weights)$"
)
_MOST_PICKLE_BYTES, _MOST_PARTS, _LONGEST_NAME = 2**24, 200_000, 1000


@dataclass(frozen=True)
class Traced:
    tensors: list[Tensor]
    torch_class: str | None
    """The transformers class that holds them, if the file tells."""
    family: str | None
    """Its folder in `transformers.models`."""


def read_traced(path: Path) -> Traced:
    if not zipfile.is_zipfile(path):
        raise CheckpointError(
            f"{path} is cut short, or is not from torch.jit.save, nor from torch.save in PyTorch 1.6 or later."
        )
    try:
        return _read(path, zipfile.ZipFile(path))
    except (CheckpointError, OSError):
        raise
    except Exception as error:  # A broken archive or pickle can raise anything.
        raise damaged(path, type(error).__name__) from None


def _read(path: Path, archive: zipfile.ZipFile) -> Traced:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise CheckpointError(f"{path} is not from torch.jit.save or torch.save. A file from torch.export is not read.")
    if entries["data.pkl"].file_size > _MOST_PICKLE_BYTES:
        raise CheckpointError(f"{path} describes its modules in over {_MOST_PICKLE_BYTES:,} bytes, as no model does.")
    if "byteorder" in entries and archive.open(entries["byteorder"]).read(6) != b"little":
        raise CheckpointError(f"{path} was saved on a big-endian machine, and cannot be read.")
    try:
        root = describe_pickle(archive.read(entries["data.pkl"]), functools.partial(_check_name, path))
    except NotImplementedError as error:
        raise _would_run(path, f"the instruction {error}") from None
    model = _unwrapped(path, root)

    @functools.lru_cache(maxsize=1)  # Tensors that share a storage are mostly read in a row.
    def read_storage(key: str) -> bytes:
        try:
            return archive.read(entries[f"data/{key}"])
        except Exception as error:  # From zipfile or zlib.
            raise damaged(path, type(error).__name__) from None

    sizes = {name: min(entry.file_size, path.stat().st_size) for name, entry in entries.items()}
    found = _tensors_in(model)
    tensors = [_tensor(name, call, sizes, read_storage) for name, call in found.items() if not _DERIVED.search(name)]
    if not tensors:
        raise CheckpointError(
            f"{path} holds no named weights. Save the trace before torch.jit.freeze or any other optimizing, "
            "and trace the module itself, not a function that calls it."
        )
    classes = [_TRANSFORMERS.match(part.name) for _, part in _walk(model) if isinstance(part, Call)]
    family = next((match["family"] for match in classes if match), None)
    return Traced(tensors, _transformers_class(model), family)


def _check_name(path: Path, name: str) -> None:
    if name in _DATA or name.startswith((_MODULE, "torch.jit._pickle.")):
        return
    if "qtensor" in name or "QInt" in name:
        raise CheckpointError(f"{path} was quantized by PyTorch. Trace the float model, and load it with dtype='int8'.")
    raise _would_run(path, repr(name[:200]))


def _would_run(path: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path} would run {what} when it is unpickled, but only modules and tensors are read. "
        "Save a trace with torch.jit.save, or the model's state_dict() alone."
    )


def _unwrapped(path: Path, module: Any) -> Any:
    """The model inside any wrappers. Those must have no weights, since what they do with them is unknown."""
    while _transformers_class(module) is None:
        holders = {name: part for name, part in _parts(module).items() if _tensors_in(part)}
        if len(holders) == 1 and _parts(inner := next(iter(holders.values()))):
            module = inner
        elif models := [name for name, part in holders.items() if _WHOLE_MODEL.search(_transformers_class(part) or "")]:
            raise CheckpointError(
                f"The wrapper in {path} has weights of its own beside its {_transformers_class(holders[models[0]])}: "
                f"{', '.join(name for name in holders if name != models[0])}. Trace the transformers model alone."
            )
        else:
            break
    return module


def _transformers_class(module: Any) -> str | None:
    return module.name.rpartition(".")[2] if isinstance(module, Call) and _TRANSFORMERS.match(module.name) else None


def _parts(value: Any) -> dict[str, Any]:
    """A module's attributes, or a dict's items."""
    state = value.state if isinstance(value, Call) and value.name.startswith(_MODULE) else value
    return {str(name): part for name, part in state.items()} if isinstance(state, dict) else {}


def _walk(root: Any) -> Iterator[tuple[str, Any]]:
    waiting, count = [("", root)], 0
    while waiting:
        name, value = waiting.pop()
        parts = _parts(value)
        if (count := count + len(parts)) > _MOST_PARTS or len(name) + max(map(len, parts), default=0) > _LONGEST_NAME:
            raise RecursionError  # A module holds itself.
        yield name, value
        waiting += [(f"{name}.{key}" if name else key, part) for key, part in reversed(parts.items())]


def _tensors_in(root: Any) -> dict[str, Call]:
    return {name: value for name, value in _walk(root) if isinstance(value, Call) and value.name == _TENSOR}


def _tensor(name: str, call: Call, sizes: dict[str, int], read_storage: Callable[[str], bytes]) -> Tensor:
    (_, kind, key, *_), offset, shape, strides, *_ = call.arguments
    numbers = (offset, *shape, *strides)
    if not (isinstance(kind, str) and isinstance(key, str) and all(type(n) is int and n >= 0 for n in numbers)):
        raise TypeError(name)
    dtype = _STORAGES[kind]
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and (last + 1) * dtype.itemsize > sizes[f"data/{key}"]:
        raise IndexError(name)

    def read() -> np.ndarray:
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, read_storage(key), offset * dtype.itemsize, steps)

    return Tensor(name, tuple(shape), dtype.name, read)
