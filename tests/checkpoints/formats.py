"""One state dict in every format that is read, written without any code of ours."""

import json

import ml_dtypes
import numpy as np
from flax import serialization, traverse_util
from safetensors.numpy import save_file

from tests.resources import reference
from tests.stand_ins import state_of as state_of

FILES = {
    "safetensors": "model.safetensors",
    "bin": "pytorch_model.bin",
    "old-bin": "pytorch_model.bin",
    "msgpack": "flax_model.msgpack",
    "npz": "bert.npz",
}
SHARDED = ("safetensors-sharded", "bin-sharded", "msgpack-sharded")
FORMATS = (*FILES, *SHARDED)
ANY_ARCHITECTURE = tuple(format for format in FORMATS if format != "npz")


def write(folder, format, state, config):
    """`config` is transformers' own, or a dict."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config if isinstance(config, dict) else config.to_dict()))
    kind = format.removesuffix("-sharded")
    if kind == format:
        _WRITERS[kind](state, folder / FILES[kind])
        return folder
    placed = {name: f"{index % 2}-{FILES[kind]}" for index, name in enumerate(state)}
    for shard in set(placed.values()):
        _WRITERS[kind]({name: value for name, value in state.items() if placed[name] == shard}, folder / shard)
    (folder / f"{FILES[kind]}.index.json").write_text(json.dumps({"weight_map": placed}))
    return folder


def weights_path(folder, format):
    return folder / (f"1-{FILES[format.removesuffix('-sharded')]}" if format in SHARDED else FILES[format])


def _pickle(state, path, **options):
    torch = reference("torch")

    def tensor(array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.tensor(array.astype(np.float32)).bfloat16()
        return torch.tensor(array)

    torch.save({name: tensor(value) for name, value in state.items()}, path, **options)


def _msgpack(state, path):
    """What transformers 4 wrote, as the real files in tests/fixtures/flax show it."""
    flat = {}
    for name, value in state.items():
        module, _, part = name.rpartition(".")
        if part == "weight":
            is_table = module.endswith(("_embeddings", "wte", "wpe", ".w"))
            part = "scale" if value.ndim == 1 else "embedding" if is_table else "kernel"
        flat[(*module.split("."), part)] = value.T if part == "kernel" else value
    path.write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(flat)))


def turbo_arrays(state):
    """The layout of TurboTransformers' tools/convert_huggingface_bert_pytorch_to_npz.py."""
    arrays = {}
    for name, value in state.items():
        if ".self.query." in name:
            joined = np.concatenate([state[name.replace("query", part)] for part in ("query", "key", "value")])
            arrays[name.replace("self.query", "qkv")] = joined.T
        elif ".self." not in name:
            arrays[name] = value.T if name.endswith("dense.weight") else value
    return arrays


_WRITERS = {
    "safetensors": save_file,
    "bin": _pickle,
    "old-bin": lambda state, path: _pickle(state, path, _use_new_zipfile_serialization=False),
    "msgpack": _msgpack,
    "npz": lambda state, path: np.savez_compressed(path, **turbo_arrays(state)),
}
