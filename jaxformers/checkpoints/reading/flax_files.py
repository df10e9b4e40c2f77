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
        # Every kernel is PyTorch's transposed, also GPT-2's, which both store the other way round.
        tensors.append(in_memory(renamed, value.T if part == "kernel" else value))
    return tensors
