"""Reading TurboTransformers' `bert.npz`.

It has the names of PyTorch's BertModel, but every dense matrix is [inputs, outputs], and each layer's query,
key and value lie side by side as `attention.qkv`.
"""

import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxformers.checkpoints.tensors import Tensor, damaged, in_memory
from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles

PARTS = ("self.query", "self.key", "self.value")
TRANSPOSED = (".dense.weight", ".qkv.weight")
UNSEEN_IN_SHAPES = ("num_attention_heads", "hidden_act", "layer_norm_eps", "pad_token_id")
_SIZES = {
    "vocab_size": ("embeddings.word_embeddings.weight", 0),
    "hidden_size": ("embeddings.word_embeddings.weight", 1),
    "max_position_embeddings": ("embeddings.position_embeddings.weight", 0),
    "type_vocab_size": ("embeddings.token_type_embeddings.weight", 0),
    "intermediate_size": ("encoder.layer.0.intermediate.dense.weight", 0),
}


def read_npz(files: ModelFiles, file: str) -> list[Tensor]:
    path = files.path(file)
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive}
    except Exception as error:  # From zipfile, zlib or NumPy's header parser.
        raise damaged(path, error if isinstance(error, ValueError) else type(error).__name__) from None
    # Plain PyTorch names would pass for Turbo's with every square matrix the wrong way round.
    if not any(".attention.qkv." in name for name in arrays):
        raise CheckpointError(f"{path} is not in TurboTransformers' layout: it has no attention.qkv.")
    tensors = []
    for name, array in arrays.items():
        array = array.T if name.endswith(TRANSPOSED) else array
        if ".attention.qkv." in name and array.ndim:
            parts = zip(PARTS, np.array_split(array, 3), strict=True)
            tensors += [in_memory(name.replace("qkv", part), third) for part, third in parts]
        else:
            tensors.append(in_memory(name, array))
    return tensors


def npz_config(files: ModelFiles, file: str, tensors: list[Tensor], overrides: Any) -> dict[str, Any]:
    """The format holds no config. Ours have a note of it; others need a config.json, or the number of heads."""
    with zipfile.ZipFile(files.path(file)) as archive:
        comment = archive.comment
    try:
        noted = {key: json.loads(comment)[key] for key in UNSEEN_IN_SHAPES}
    except (ValueError, TypeError, KeyError, RecursionError):
        noted = {}
    if not noted and "config.json" in files:
        # The file holds a backbone, whatever the model that it came from had on top.
        return {"model_type": "bert"} | files.json("config.json") | {"architectures": ["BertModel"]}
    if not noted and not (isinstance(overrides, Mapping) and "num_attention_heads" in overrides):
        raise CheckpointError(
            f"{files.folder / file} does not say how many attention heads it has. "
            "Put the model's config.json beside it, or pass "
            'config={"num_attention_heads": 12}, the number for BERT-base.'
        )
    shapes = {tensor.name: tensor.shape for tensor in tensors if len(tensor.shape) == 2}
    sizes = {key: shapes[name][axis] for key, (name, axis) in _SIZES.items() if name in shapes}
    layers = {name.split(".")[2] for name in shapes if name.startswith("encoder.layer.")}
    return {"model_type": "bert", "architectures": ["BertModel"], "num_hidden_layers": len(layers), **sizes, **noted}
