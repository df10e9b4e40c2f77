"""An adapter's folder, listed but not yet read."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from safetensors import safe_open

from jaxformers.checkpoints.names import plain_name
from jaxformers.checkpoints.reading.peft.settings import Settings
from jaxformers.checkpoints.reading.shared_tables import EACH_STACKS_COPY, are_equal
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
LENGTHS = ".lora_magnitude_vector"
_HALVES = {".lora_A.weight": "A", ".lora_B.weight": "B", ".lora_embedding_A": "A", ".lora_embedding_B": "B"}
_HALVES |= {LENGTHS: "lengths", f"{LENGTHS}.weight": "lengths"}
# A table that was both resized and in modules_to_save is stored again under these, beside its plain name.
_COPY = re.compile(r"\.(original_module|modules_to_save(\.default)?)(?=\.)")
_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Pair:
    """The two thin matrices of one of PyTorch's modules."""

    module: str
    down: Tensor
    up: Tensor
    lengths: Tensor | None
    """DoRA's, of each row."""


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    settings: Settings
    tensors: list[Tensor]
    labels: list[str] | None
    """Known only for an adapter that was saved here, since PEFT has no place for them."""

    def whole(self, architecture: Architecture) -> dict[str, Tensor]:
        """The tensors that replace the base's, by their plain names."""
        named = {
            plain_name(tensor.name.removeprefix(PREFIX).replace(BASE_LAYER, ""), architecture): tensor
            for tensor in self.tensors
            if not tensor.name.endswith(tuple(_HALVES))
        }
        if architecture.shares_words and (copies := [named.pop(one) for one in EACH_STACKS_COPY if one in named]):
            if len(copies) < 2 or not are_equal(*copies):
                raise InputError("It gives the encoder and the decoder different word tables, which is not supported.")
            named[f"{architecture.names['words']}.weight"] = copies[0]
        return named

    def changes_unread_table(self, architecture: Architecture) -> bool:
        """PyTorch's stacks each have a module for the shared word table, which an adapter or a copy of it may miss."""
        if not architecture.shares_words:
            return False
        words = str(architecture.names["words"])
        if f"{words}.weight" in self.pairs(architecture):
            return True
        return self.settings.saves_copy(words) and not any("embed_tokens" in tensor.name for tensor in self.tensors)

    def pairs(self, architecture: Architecture) -> dict[str, Pair]:
        """By the plain name of the weight that each is added to."""
        halves: dict[str, dict[str, Tensor]] = {}
        for tensor in self.tensors:
            for end, half in _HALVES.items():
                if tensor.name.endswith(end):
                    halves.setdefault(tensor.name.removeprefix(PREFIX).removesuffix(end), {})[half] = tensor
        pairs, outputs = {}, [head.names.get("decoder") for head in architecture.heads.values()]
        for module, found in halves.items():
            if ("lengths" in found) != self.settings.has_lengths:
                raise InputError(f"Its use_dora and the tensors of {module} disagree.")
            if not {"A", "B"} <= found.keys():
                raise InputError(f"It has only half of the adapter of {module}.")
            is_table = module in outputs or "lora_embedding" in found["A"].name
            if not (is_table and self.settings.ties_tables):
                self.settings.check_target(module)
            pairs[plain_name(f"{module}.weight", architecture)] = Pair(
                module, found["A"], found["B"], found.get("lengths")
            )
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
