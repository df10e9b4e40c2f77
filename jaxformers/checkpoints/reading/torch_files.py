"""PyTorch's own tensors: those of a `pytorch_model.bin`, and those of a live model."""

import functools
import pickle
import re
import warnings
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jaxformers.checkpoints.tensors import Tensor, damaged
from jaxformers.errors import CheckpointError, InputError, import_extra
from jaxformers.hub.sources import ModelFiles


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
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise _not_only_tensors(path, found[1]) from None
        raise damaged(path, type(error).__name__) from None
    if not isinstance(state, Mapping):
        raise _not_only_tensors(path, f"a {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise _not_only_tensors(path, f"{name!r} ({type(value).__name__})")
    return torch_tensors(state, str(path), copy=False)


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
