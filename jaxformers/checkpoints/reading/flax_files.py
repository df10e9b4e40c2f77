"""transformers 4's `flax_model.msgpack`, under the names and layout of PyTorch."""

import numpy as np
from flax import serialization, traverse_util

from jaxformers.checkpoints.tensors import Tensor, damaged, in_memory
from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles


def read_msgpack(files: ModelFiles, file: str) -> list[Tensor]:
    path = files.path(file)
    try:
        flat = traverse_util.flatten_dict(serialization.msgpack_restore(path.read_bytes()), sep=".")
    except Exception as error:  # Flax checks nothing, so a broken file can raise anything.
        raise damaged(path, type(error).__name__) from None
    tensors = []
    for name, value in flat.items():
        if not isinstance(value, np.ndarray):
            raise CheckpointError(f"{path} holds {name!r} ({type(value).__name__}), but only arrays are read.")
        module, _, part = name.rpartition(".")
        renamed = f"{module}.weight" if part in ("kernel", "scale", "embedding") else name
        # A kernel ends with [inputs, outputs], and PyTorch's begins with [outputs, inputs]. GPT-2's swaps both.
        is_kernel = part == "kernel" and value.ndim > 1
        tensors.append(in_memory(renamed, np.moveaxis(value, (-1, -2), (0, 1)) if is_kernel else value))
    return tensors
