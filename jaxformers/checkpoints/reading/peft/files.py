"""An adapter's folder, listed but not yet read."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from safetensors import safe_open

from jaxformers.checkpoints.names import plain_name
from jaxformers.checkpoints.reading.peft.settings import Settings
from jaxformers.checkpoints.reading.torch_files import read_pickle
from jaxformers.checkpoints.tensors import Tensor, read_safetensors
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.adapters import ADAPTER_CONFIG
from jaxformers.hub.sources import ModelFiles
from jaxformers.models.architecture import Architecture

WEIGHTS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
BASE_LAYER = ".base_layer"
"""Follows the name of a module that has an adapter, in the names of its own tensors."""
_HALVES = {".lora_A.weight": "A", ".lora_B.weight": "B", ".lora_embedding_A": "A", ".lora_embedding_B": "B"}
# A table that was both resized and in modules_to_save is stored again under these, beside its plain name.
_COPY = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")
_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Pair:
    """The two thin matrices of one of PyTorch's modules."""

    module: str
    down: Tensor
    up: Tensor


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    settings: Settings
    tensors: list[Tensor]
    labels: list[str] | None
    """Known only for an adapter that was saved here, since PEFT has no place for them."""

    def whole(self, architecture: Architecture) -> dict[str, Tensor]:
        """The tensors that replace the base's, by their plain names."""
        return {
            plain_name(tensor.name.removeprefix(PREFIX).replace(BASE_LAYER, ""), architecture): tensor
            for tensor in self.tensors
            if not tensor.name.endswith(tuple(_HALVES))
        }

    def pairs(self, architecture: Architecture) -> dict[str, Pair]:
        """By the plain name of the weight that each is added to."""
        halves: dict[str, dict[str, Tensor]] = {}
        for tensor in self.tensors:
            for end, half in _HALVES.items():
                if tensor.name.endswith(end):
                    halves.setdefault(tensor.name.removeprefix(PREFIX).removesuffix(end), {})[half] = tensor
        pairs, outputs = {}, [head.names.get("decoder") for head in architecture.heads.values()]
        for module, found in halves.items():
            if len(found) < 2:
                raise InputError(f"It has only half of the adapter of {module}.")
            is_table = module in outputs or "lora_embedding" in found["A"].name
            if not (is_table and self.settings.ties_tables):
                self.settings.check_target(module)
            pairs[plain_name(f"{module}.weight", architecture)] = Pair(module, found["A"], found["B"])
        return pairs


def open_adapter(files: ModelFiles, prefix: str = "") -> PeftAdapter:
    with _refusing(f"{prefix}{ADAPTER_CONFIG} of {files.name} cannot be used."):
        settings = Settings(files.json(prefix + ADAPTER_CONFIG))
    labels = None
    if prefix + WEIGHTS not in files and prefix + _PICKLE in files:
        tensors = read_pickle(files, prefix + _PICKLE)
    else:
        tensors = read_safetensors(files, prefix + WEIGHTS)
        metadata = safe_open(files.path(prefix + WEIGHTS), "numpy").metadata() or {}
        with contextlib.suppress(KeyError, ValueError, TypeError):
            labels = list(map(str, json.loads(metadata["labels"])))
    names = {tensor.name for tensor in tensors}
    tensors = [one for one in tensors if not (_COPY.search(one.name) and _COPY.sub("", one.name) in names)]
    for tensor in tensors:
        if tensor.dtype not in _FLOATS:
            raise CheckpointError(f"{tensor.name} of {files.name} is {tensor.dtype}, which is not supported.")
    return PeftAdapter(files.name, settings, tensors, labels)


def fitting(name: object) -> contextlib.AbstractContextManager[None]:
    """Around putting a stored adapter, of any format, on a model."""
    return _refusing(f"{name} does not fit this model.")


@contextlib.contextmanager
def _refusing(first_sentence: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CheckpointError(f"{first_sentence} {error}") from None
