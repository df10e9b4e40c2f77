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
    """A run's latest state, in one file that is replaced whole. `settings` tell one run from another."""

    def __init__(self, folder: Source, settings: Mapping[str, Any]) -> None:
        self._path, self._settings = Path(folder).expanduser() / "run.safetensors", settings
        if self._path.parent.is_file():
            raise InputError(f"{folder} is a file. Give the name of a folder.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for draft in self._path.parent.glob(f".{self._path.name}.*.partial"):  # Left by a kill while saving.
            draft.unlink()

    def write(self, state: Any, history: Mapping[str, list]) -> None:
        write_tensors(self._path, _RUN_FORMAT, _by_path(state), {"settings": self._settings, "history": history})

    def read(self, state: Any, history: dict[str, list]) -> tuple[Any, dict[str, list]]:
        """What was last written, placed like `state`, or else the arguments."""
        if not self._path.exists():
            return state, history
        tensors, notes = read_tensors(self._path, _RUN_FORMAT)
        mend = "To resume it, pass what it was started with; to start afresh, choose another folder."
        for name, value in self._settings.items():
            if (saved := notes["settings"].get(name)) != value:
                raise InputError(f"{self._path} is from a run with another {name} ({saved}, not {value}). {mend}")
        fresh = _by_path(state)
        if {name: x.shape for name, x in fresh.items()} != {name: x.shape for name, x in tensors.items()}:
            raise InputError(f"{self._path} is from a run with another optimizer. {mend}")
        leaves = [
            jax.device_put(jnp.array(tensors[name]), like.sharding if like.committed else None)
            for name, like in fresh.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(state), leaves), notes["history"]


def _by_path(tree: Any) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path): jnp.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
