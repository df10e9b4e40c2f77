"""Compiled programs in the user's cache, each under the hash of all that went into it."""

import contextlib
import hashlib
import io
import os
import pickle
import platform
import types
import zlib
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxformers.cache import fingerprints
from jaxformers.cache.folder import user_cache
from jaxformers.cache.private_files import read_private, write_private
from jaxformers.kernels.cpu.library import why_unavailable
from jaxformers.kernels.gpu import cards
from jaxformers.kernels.gpu.winners import winners
from jaxformers.threads import thread_count

# Taken as the code is imported, so that it tells what runs and not what an upgrade has put on the disk since.
_PACKAGE, _PACKAGE_TIMES = fingerprints.package(), fingerprints.package_times()
# Later imports add settings of their own, which none of these programs reads.
_SETTINGS = sorted(jax.config.values)
_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# The modules whose code the key covers. JAX's traced functions are not among them, so neither is any `replace=`.
_KNOWN_CODE = ("builtins", "collections", "flax.", "jax._src.tree_util", "jaxformers.", "jaxlib.", "ml_dtypes", "numpy")
_NOT_PICKLED = (pickle.PicklingError, TypeError, AttributeError, ValueError)


class _KeyPickler(pickle.Pickler):
    """Unlike a `repr`, a pickle leaves no field out. But it holds only the name of a class or a function."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.fast = True  # Or the bytes would depend on which equal values are one object.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and not value.__module__.startswith(_KNOWN_CODE):
            raise pickle.PicklingError(f"{value} may be edited between runs")
        return NotImplemented


def file_for(*program: object) -> Path | None:
    """None if nothing is to be kept, or if `program` holds a user's own code."""
    config: Any = jax.config
    is_off = not config.jax_enable_compilation_cache or config.values["jax_compilation_cache_max_size"] == 0
    if is_off or config.jax_compilation_cache_dir is not None or (cache := user_cache()) is None:
        return None
    described = io.BytesIO()
    try:
        _KeyPickler(described).dump(program)
    except _NOT_PICKLED:
        return None
    return cache.entry("program", hashlib.sha256(described.getbuffer()).hexdigest(), _environment())


def _environment() -> tuple[object, ...]:
    device, values = jax.local_devices()[0], jax.config.values
    software = (_PACKAGE, platform.python_version(), *(module.__version__ for module in (jax, jaxlib, flax, np)))
    settings = ([values[name] for name in _SETTINGS], [os.environ.get(name) for name in _FLAGS])
    # XLA splits a loop by the number of threads.
    hardware = (fingerprints.processor(), thread_count(), device.id, device.device_kind, cards.card())
    # Asking also registers the native kernels, without which a program that calls them cannot load.
    return software, settings, hardware, device.client.platform_version, why_unavailable(), winners()


def load(file: Path | None, arguments: Any, results: Any = None) -> Any:
    """None unless the file holds a program that loads. `results` is their pytree's structure, if not the stored one."""
    content = None if file is None else read_private(file)
    if content is None:
        return None
    device = jax.local_devices()[0]
    try:
        executable, stored_results = pickle.loads(zlib.decompress(content))
        return deserialize_and_load(
            executable, jax.tree.structure(arguments), results or stored_results, device.client, [device]
        )
    except Exception:  # Whatever JAX has against it, compiling again mends.
        return None


def save(file: Path, compiled: Any) -> None:
    cache = user_cache()
    if cache is None or fingerprints.package_times() != _PACKAGE_TIMES:  # A notebook may have reloaded edited code.
        return
    with contextlib.suppress(*_NOT_PICKLED, NotImplementedError, jax.errors.JaxRuntimeError):
        executable, _, results = serialize(compiled)
        write_private(file, zlib.compress(pickle.dumps((executable, results)), 1))
    cache.trim()
