"""Writes that appear whole or not at all."""

import contextlib
import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxformers.errors import InputError
from jaxformers.hub.sources import Source


@contextlib.contextmanager
def atomic_file(path: Source) -> Iterator[BinaryIO]:
    """A binary stream whose content replaces `path` once the block has finished."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file to write.")
    if target.exists() and not target.is_file():  # A pipe or a device cannot be replaced.
        with target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {target.parent}.")
    draft = _draft_beside(target)
    try:
        with draft.open("xb") as stream:
            yield stream
        _sync(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Source, *, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `path` once the block has finished."""
    target = check_folder_target(path, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_beside(target)
    draft.mkdir()
    try:
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _sync(file)
        if overwrite and target.exists():
            _exchange(draft, target)
        else:
            with contextlib.suppress(FileNotFoundError):
                target.rmdir()
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_folder_target(path: Source, *, overwrite: bool) -> Path:
    """Refuse to replace anything without leave, and anything but a model even with it."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{path} is a file. Give the name of a folder.")
    if target.exists() and any(target.iterdir()):
        if not overwrite:
            raise already_exists(path)
        has_weights = any(target.glob("*.safetensors"))
        if not has_weights or Path.cwd().is_relative_to(target):
            raise InputError(
                f"{path} is not a saved model, or holds the working directory, so it is not replaced. "
                "Choose another folder."
            )
    return target


def check_file_target(path: Source, *, overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a folder or a device, but this format is one file. Give a file's name.")
    if target.exists() and not overwrite:
        raise already_exists(path)
    return target


def already_exists(path: Source) -> InputError:
    return InputError(f"{path} already exists. To replace it, pass overwrite=True (or --overwrite).")


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")


def _sync(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _exchange(draft: Path, target: Path) -> None:
    """Swap two folders: in one step where Linux can, so that a kill never leaves the name empty."""
    if sys.platform == "linux" and (renameat2 := getattr(ctypes.CDLL(None), "renameat2", None)):
        at_cwd, rename_exchange = -100, 2
        if renameat2(at_cwd, bytes(draft), at_cwd, bytes(target), rename_exchange) == 0:
            return
    old = target.rename(_draft_beside(target).with_suffix(".old"))
    try:
        draft.rename(target)
    except BaseException:
        old.rename(target)
        raise
    old.rename(draft)
