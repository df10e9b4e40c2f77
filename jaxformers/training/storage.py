"""What training writes: single safetensors files with notes, and among them the state of a run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jaxformers.checkpoints.tensors import damaged
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import Source
from jaxformers.models.model import Model
from jaxformers.models.weights import copy_model, in_storage_dtype
from jaxformers.records.atomic import atomic_file

_RUN_FORMAT = "jaxformers-run-1"


def write_tensors(path: Path, format: str, tensors: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    with atomic_file(path) as stream:
        stream.write(save(arrays, {"format": format, "notes": json.dumps(notes)}))


def read_tensors(source: Source, *formats: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    path = Path(source).expanduser()
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}.")
    try:
        opened: Any = safe_open(path, "numpy")
        metadata = opened.metadata() or {}
        if (format := metadata.get("format")) not in formats:
            raise CheckpointError(f"{path} has the format {format!r}, not {' or '.join(map(repr, formats))}.")
        return {name: opened.get_tensor(name) for name in opened.keys()}, json.loads(metadata["notes"])  # noqa: SIM118
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise damaged(path, error) from None


def digest(arrays: Any) -> str:
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(arrays):
        # A copy on the device, since a view held by NumPy would keep the original from being donated.
        hashed.update(np.asarray(jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf).tobytes())
    return hashed.hexdigest()[:12]


class SavedRun:
    """A run's latest state, in one file that is replaced whole."""

    def __init__(self, folder: Source) -> None:
        self._path = Path(folder).expanduser() / "run.safetensors"
        if self._path.parent.is_file():
            raise InputError(f"{folder} is a file. Give the name of a folder.")
        self._tensors, self._notes = read_tensors(self._path, _RUN_FORMAT) if self._path.exists() else ({}, {})
        self.started_with: dict[str, Any] = self._notes.get("settings", {})
        """The settings of the run that is there, if one is."""
        self._settings: Mapping[str, Any] = {}

    @property
    def is_verbatim(self) -> bool:
        """Whether the run began before prompts and end tokens were added to data. It must go on as it began."""
        return bool(self.started_with) and self.started_with.get("verbatim", True)

    def model_digest(self, model: Model) -> str:
        """The first runs knew a 16-bit model with LoRA by its head in 16 bits, which `add_lora` now widens."""
        if self.is_verbatim and model.dtype in ("bfloat16", "float16"):
            narrow = copy_model(model)
            narrow.head = jax.tree.map(lambda leaf: in_storage_dtype("head", leaf, model.dtype), model.head)
            if (known := digest(narrow)) == self.started_with.get("model"):
                return known
        return digest(model)

    def write(self, state: Any, history: Mapping[str, list]) -> None:
        write_tensors(self._path, _RUN_FORMAT, _by_path(state), {"settings": self._settings, "history": history})

    def resume(self, settings: Mapping[str, Any], state: Any, history: dict[str, list]) -> tuple[Any, dict[str, list]]:
        """What was last written, placed like `state`, or else the arguments. `settings` tell one run from another."""
        self._settings = {**settings, "verbatim": self.is_verbatim}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for draft in self._path.parent.glob(f".{self._path.name}.*.partial"):  # Left by a kill while saving.
            draft.unlink()
        if not self._notes:
            return state, history
        tensors, self._tensors = self._tensors, {}
        mend = "To resume it, pass what it was started with; to start afresh, choose another folder."
        for name, value in settings.items():
            if (saved := self.started_with.get(name)) != value:
                raise InputError(f"{self._path} is from a run with another {name} ({saved}, not {value}). {mend}")
        fresh = _by_path(state)
        if {name: x.shape for name, x in fresh.items()} != {name: x.shape for name, x in tensors.items()}:
            raise InputError(f"{self._path} is from a run with another optimizer. {mend}")
        leaves = [
            jax.device_put(jnp.array(tensors[name]), like.sharding if like.committed else None)
            for name, like in fresh.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(state), leaves), self._notes["history"]


def _by_path(tree: Any) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): jnp.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
