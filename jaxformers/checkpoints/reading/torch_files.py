"""PyTorch's own tensors: those of a `pytorch_model.bin`, and those of a live model."""

import contextlib
import functools
import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxformers.checkpoints.tensors import Tensor, damaged
from jaxformers.errors import CheckpointError, InputError, import_extra
from jaxformers.hub.sources import ModelFiles

_OF_TENSORS = re.compile(r"torch\._utils _rebuild\w+|torch \w+Storage|collections OrderedDict")


def read_pickle(files: ModelFiles, file: str) -> list[Tensor]:
    torch = import_extra("torch", f"Reading {file} of {files.name}")
    # Older releases let a crafted file run code in spite of weights_only (CVE-2025-32434).
    if torch.__version__ < (2, 6):
        raise InputError(f"Reading {file} safely needs torch 2.6 or later, not {torch.__version__}. Upgrade it.")
    path = files.path(file)
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A broken pickle can raise anything.
        # PyTorch's own message advises turning the protection off.
        if isinstance(error, pickle.UnpicklingError) and (names := _code_in(path)):
            raise _not_only_tensors(path, ", ".join(names)) from None
        raise damaged(path, type(error).__name__) from None
    if not isinstance(state, Mapping):
        raise _not_only_tensors(path, f"a {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise _not_only_tensors(path, f"{name!r} ({type(value).__name__})")
    return torch_tensors(state, str(path), copy=False)


def _code_in(path: Path) -> list[str]:
    """The functions and classes that a refused file names, beyond those of tensors."""
    names = set()
    with path.open("rb") as file, contextlib.suppress(Exception):  # It may be damaged too.
        # In the old layout, three pickles of versions come before that of the weights.
        pickles: list[Any] = [file] * 4
        if zipfile.is_zipfile(path):
            archive = zipfile.ZipFile(file)
            pickles = [archive.open(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        for stream in pickles:
            names |= {str(name) for opcode, name, _ in pickletools.genops(stream) if opcode.name == "GLOBAL"}
    return sorted(name.replace(" ", ".") for name in names if not _OF_TENSORS.fullmatch(name))


def _not_only_tensors(path: object, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path} holds {what}, but only named tensors are read, so that a checkpoint runs no code. "
        "Save the model's state_dict() alone."
    )


def torch_tensors(state: Mapping[str, Any], source: str, *, copy: bool) -> list[Tensor]:
    """Without `copy`, JAX may keep the tensors' memory, so nothing else may write to them."""
    import torch

    def read(tensor: Any) -> np.ndarray:
        tensor = tensor.detach().to("cpu", copy=copy)
        is_bfloat16 = tensor.dtype == torch.bfloat16
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()

    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise CheckpointError(f"{name} of {source} is sparse, quantized or without values. Give dense weights.")
    return [
        Tensor(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), functools.partial(read, tensor))
        for name, tensor in state.items()
    ]
