"""Finding a folder's weights among the formats that are read."""

import importlib.util
from collections.abc import Callable
from typing import Any

from jaxformers.checkpoints.reading.flax_files import read_msgpack
from jaxformers.checkpoints.reading.torch_files import read_pickle
from jaxformers.checkpoints.reading.turbo import read_npz
from jaxformers.checkpoints.tensors import Tensor, read_safetensors
from jaxformers.errors import CheckpointError
from jaxformers.hub.adapters import ADAPTER_CONFIG
from jaxformers.hub.sources import ModelFiles

_INDEX = ".index.json"
_READERS: dict[str, Callable[[ModelFiles, str], list[Tensor]]] = {
    "model.safetensors": read_safetensors,
    "pytorch_model.bin": read_pickle,
    "flax_model.msgpack": read_msgpack,
    "bert.npz": read_npz,
}


def weights_file(files: ModelFiles, folder: str = "", named: Any = None) -> str:
    """The file, or index of shards, that the weights in `folder` are read from. A config may have `named` it."""
    if files.weights and not folder:
        return files.weights
    if named is not None:
        if not isinstance(named, str) or not named.removesuffix(_INDEX).endswith(".safetensors"):
            raise CheckpointError(
                f"transformers_weights={named!r} in the config of {files.name} is not supported. "
                "Name a safetensors file or its index."
            )
        if folder + named not in files:
            raise CheckpointError(
                f"transformers_weights in the config of {files.name} names {folder + named}, which is not there."
            )
        return folder + named
    found = _weights_files(files, folder)
    if not found and folder + ADAPTER_CONFIG in files:
        raise CheckpointError(f"{files.name} is an adapter, not a whole model. Merge it with `jaxformers convert`.")
    if not found:
        raise CheckpointError(f"{files.name} has no weights: expected {' or '.join(folder + n for n in _READERS)}.")
    # Many older repositories hold a pickle and a Flax file, and the second needs no PyTorch.
    return min(found, key=lambda file: ".bin" in file and importlib.util.find_spec("torch") is None)


def has_weights(files: ModelFiles, folder: str) -> bool:
    return bool(_weights_files(files, folder))


def _weights_files(files: ModelFiles, folder: str) -> list[str]:
    return [file for name in _READERS for file in (folder + name, folder + name + _INDEX) if file in files]


def list_tensors(files: ModelFiles, folder: str = "", named: Any = None) -> list[Tensor]:
    file = weights_file(files, folder, named)
    read = read_safetensors if named else _READERS.get(file.removeprefix(folder).removesuffix(_INDEX), read_npz)
    if not file.endswith(_INDEX):
        return read(files, file)
    placed = files.json(file).get("weight_map")
    if not isinstance(placed, dict) or not all(isinstance(shard, str) for shard in placed.values()):
        raise CheckpointError(f"{file} in {files.name} has no weight_map from tensors to files.")
    shards = [folder + shard for shard in sorted(set(placed.values()))]
    for shard in shards:  # Before gigabytes of the others are downloaded or read.
        files.require(shard)
    return [tensor for shard in shards for tensor in read(files, shard)]
