"""JAX's persistent compilation cache, kept in the commands' folder.

JAX names and serialises the programs, but its own store is not used: that writes in place, never replaces a
damaged entry, and under a size limit stops adding once a killed process has left half an entry.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxformers.cli import fingerprints
from jaxformers.cli.cache import Cache, entry_name

_FILE = "program"


class _Store:
    """The methods that JAX asks of a store."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._path = cache, cache.folder

    def get(self, key: str) -> bytes | None:
        if entry := self._cache.find(self._name(key)):
            with contextlib.suppress(OSError):  # Another process may just have removed it.
                return (entry / _FILE).read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        self._cache.add(self._name(key), len(value), lambda draft: (draft / _FILE).write_bytes(value))

    @staticmethod
    def _name(key: str) -> str:
        # JAX's key covers the program, jaxlib's version, XLA's flags and the devices.
        return entry_name("program", key, fingerprints.processor())


@contextlib.contextmanager
def cached_programs(cache: Cache) -> Iterator[None]:
    """Keep what is compiled in the block, and then put JAX's settings back."""
    hooks = _hooks()
    if hooks is None or _user_has_chosen():
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(cache.folder),
        # The default keeps only what took a second, but a start is made of many quicker programs.
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        # On a GPU, XLA would write files of its own there, unchecked and unbounded.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    with contextlib.ExitStack() as undo:
        undo.callback(hooks.reset_cache)
        undo.callback(setattr, hooks, "get_file_cache", hooks.get_file_cache)
        hooks.get_file_cache = lambda path: (_Store(cache), path)
        for name, value in settings.items():
            if not os.environ.get(name.upper()):
                undo.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, value)
        hooks.reset_cache()  # JAX decides once whether it has a cache.
        yield


def _user_has_chosen() -> bool:
    """Whether JAX's cache has been given a place, or turned off."""
    values = jax.config.values
    is_off = not values["jax_enable_compilation_cache"] or values["jax_compilation_cache_max_size"] == 0
    return is_off or values["jax_compilation_cache_dir"] is not None


def _hooks() -> Any:
    """JAX has no public way to give it a store. If a later one moves this, the commands compile every time."""
    with contextlib.suppress(ImportError):
        from jax._src import compilation_cache

        if hasattr(compilation_cache, "get_file_cache") and hasattr(compilation_cache, "reset_cache"):
            return compilation_cache
    return None
