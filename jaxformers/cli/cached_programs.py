"""Pointing JAX's persistent compilation cache at the commands' folder."""

import contextlib
import os
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxformers import __version__
from jaxformers.cache import fingerprints
from jaxformers.cache.folder import Cache, check, remove


@contextlib.contextmanager
def cached_programs(cache: Cache, *job: object) -> Iterator[None]:
    """Keep what is compiled in the block, and then put JAX's settings back.

    Each job has its own entry, so that a start checks only programs that it may run.
    """
    # JAX's key covers the program, XLA's flags and the devices. How it compresses depends on Python's version.
    software = (__version__, jax.__version__, platform.python_version())
    entry = cache.entry("programs", job, software, fingerprints.processor())
    with contextlib.ExitStack() as stack:
        stack.callback(cache.trim)
        if not _user_has_chosen() and _prepare(entry):
            stack.callback(check, entry)
            stack.enter_context(_mending(entry))
            _configure(entry, stack)
        yield


def _user_has_chosen() -> bool:
    """Whether JAX's cache has been given a place, or turned off."""
    values = jax.config.values
    is_off = not values["jax_enable_compilation_cache"] or values["jax_compilation_cache_max_size"] == 0
    return is_off or values["jax_compilation_cache_dir"] is not None


def _prepare(entry: Path) -> bool:
    if not check(entry):
        remove(entry)
        try:
            entry.mkdir()
        except OSError:
            return False
    return True


def _configure(entry: Path, undo: contextlib.ExitStack) -> None:
    settings = {
        "jax_compilation_cache_dir": str(entry),
        # The default keeps only what took a second, but a start is made of many quicker programs.
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        # On a GPU, XLA would write files of its own there.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    undo.callback(reset_cache)
    for name, value in settings.items():
        if not os.environ.get(name.upper()):
            undo.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
    reset_cache()  # JAX decides once whether it has a cache.


@contextlib.contextmanager
def _mending(entry: Path) -> Iterator[None]:
    """JAX warns of a program that it cannot read, such as one that a kill cut short, but never replaces it."""
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *details: Any) -> None:
        if str(message).startswith("Error reading persistent compilation cache"):
            remove(entry)
            _prepare(entry)
        else:
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "Error reading persistent compilation cache")
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        warnings.showwarning = mend_or_show  # type: ignore[assignment]
        yield
