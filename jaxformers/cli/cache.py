"""The commands' cache folder: entries that are whole and checked, or absent.

It takes no lock. An entry appears by one rename and is checked before each use, so the worst that another
process can cause is a miss.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from jaxformers.errors import InputError
from jaxformers.records.atomic import atomic_folder

_DEFAULT_MEGABYTES = "4000"
_CHECKSUM = "checksum"
# The folder may be one that the user keeps other things in, so nothing but these names is ever removed.
_OURS = re.compile(r"\.?(program|int8)-[0-9a-f]{64}(\.\w+\.partial)?")
_ABANDONED_SECONDS = 3600


class _Entry(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def is_draft(self) -> bool:
        return self.path.name.startswith(".")


@dataclass(frozen=True)
class Cache:
    """No method raises for the state of the folder: a command works without its cache, only later."""

    folder: Path
    limit: int
    """In bytes."""

    def find(self, name: str) -> Path | None:
        """The entry's folder, if it is as it was written. A damaged one is removed, so that `add` can mend it."""
        entry = self.folder / name
        with contextlib.suppress(OSError):
            if (entry / _CHECKSUM).read_bytes() == _checksum(name, entry):
                with contextlib.suppress(OSError):  # A read-only cache is still of use.
                    os.utime(entry)
                return entry
        _remove(entry)
        return None

    def add(self, name: str, size: int, write: Callable[[Path], object]) -> None:
        """Keep the files, of about `size` bytes, that `write` puts in a folder."""
        if size > self.limit:
            return
        # InputError means that another process has added this entry first.
        with contextlib.suppress(OSError, InputError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Programs are code that will be run.
            self._shrink_to(self.limit - size)
            with atomic_folder(self.folder / name, overwrite=False) as draft:
                write(draft)
                (draft / _CHECKSUM).write_bytes(_checksum(name, draft))
        self._shrink_to(self.limit)

    def size(self) -> int:
        return sum(entry.size for entry in self._entries())

    def _shrink_to(self, room: int) -> None:
        """Remove what killed processes left, and then the entries that were used longest ago."""
        for entry in sorted(self._entries(), reverse=True):
            if entry.is_draft:
                if entry.used < time.time() - _ABANDONED_SECONDS:
                    _remove(entry.path)
            elif (room := room - entry.size) < 0:
                _remove(entry.path)

    def _entries(self) -> list[_Entry]:
        entries = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if _OURS.fullmatch(path.name):
                    with contextlib.suppress(OSError):  # Another process may be removing it.
                        size = sum(file.stat().st_size for file in path.iterdir())
                        entries.append(_Entry(path.stat().st_mtime, size, path))
        return entries


def user_cache() -> Cache | None:
    """The cache that the environment asks for, or None if it is turned off."""
    place = os.environ.get("JAXFORMERS_CACHE") or platformdirs.user_cache_dir("jaxformers", appauthor=False)
    if place.lower() in ("off", "0", "false", "no"):
        return None
    megabytes = os.environ.get("JAXFORMERS_CACHE_MB") or _DEFAULT_MEGABYTES
    with contextlib.suppress(ValueError):
        if 0 <= (limit := float(megabytes) * 1e6) < math.inf:
            return Cache(Path(place).expanduser().absolute(), int(limit))
    raise InputError(f"JAXFORMERS_CACHE_MB is {megabytes!r}. Give a number of megabytes, such as {_DEFAULT_MEGABYTES}.")


def entry_name(kind: str, *depends_on: object) -> str:
    """The name of a "program" or "int8" entry, from everything that could change its content."""
    return f"{kind}-{hashlib.sha256(ascii(depends_on).encode()).hexdigest()}"


def _checksum(name: str, folder: Path) -> bytes:
    """A CRC, since the enemy is accident and a model has to be checked at every start."""
    lines = [name]
    for file in sorted(folder.iterdir()):
        if file.name != _CHECKSUM:
            crc = 0
            with file.open("rb") as stream:
                while block := stream.read(2**20):
                    crc = zlib.crc32(block, crc)
                lines.append(f"{file.name!a} {stream.tell()} {crc:08x}")
    return "\n".join(lines).encode()


def _remove(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    with contextlib.suppress(OSError):  # In case a file has taken the folder's place.
        entry.unlink()
