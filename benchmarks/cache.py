"""Converted models and reference answers, kept in the user's cache folder."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxformers" / "benchmarks"


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name, which `write` makes the first time: whole or not at all."""
    path = FOLDER / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            write(draft)
            draft.rename(path)
    return path


def converted(name: str, convert: Callable[..., None], *args: object) -> Path:
    """Cache `convert(*args, path)`, run in a process apart so that it adds nothing to our peak memory."""

    def write(path: Path) -> None:
        process = multiprocessing.get_context("spawn").Process(target=convert, args=(*args, path))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"converting {name} failed")

    return cached(name, write)
