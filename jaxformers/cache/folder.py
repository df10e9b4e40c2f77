"""The cache folder, with one limit on everything in it.

An entry is a file with a compiled program or a card's tuning, or a folder with quantized matrices or a file's digest.
There is no lock. Files are checked before each use, so the worst that another process can cause is a miss.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from jaxformers.cache import fingerprints
from jaxformers.errors import InputError

_DEFAULT_MEGABYTES = "4000"
# The folder may be one that the user keeps other things in, so nothing but these names is ever removed.
_OURS = re.compile(r"\.?(programs?|int8|int4|digest|tuning)-[0-9a-f]{64}(\.\w+\.partial)?")


@dataclass(frozen=True)
class Cache:
    """No method raises for the state of the folder: everything works without the cache, only later."""

    folder: Path
    limit: int
    """In bytes."""

    def entry(self, kind: str, *depends_on: object) -> Path:
        """The place of an entry, from everything that could change its content."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Programs are code that will be run.
        return self.folder / f"{kind}-{hashlib.sha256(ascii(depends_on).encode()).hexdigest()}"

    def digest(self, file: Path) -> str:
        """The SHA-256 of a file, which is read only if it has changed since it was last asked about."""
        note = self.entry("digest", fingerprints.file(file)) / "sha256"
        with contextlib.suppress(OSError):
            if check(note.parent) and len(known := note.read_text("latin-1")) == 64:
                return known
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        with contextlib.suppress(OSError):
            note.parent.mkdir(exist_ok=True)
            note.write_text(digest)
        return digest

    def size(self) -> int:
        return sum(size for _, size, _ in self._entries())

    def trim(self) -> None:
        """Remove the entries that were used longest ago."""
        room = self.limit
        for _, size, entry in sorted(self._entries(), reverse=True):
            if size <= room:
                room -= size
            else:
                remove(entry)

    def _entries(self) -> list[tuple[float, int, Path]]:
        """When each was last used, its size, and its place."""
        entries = []
        with contextlib.suppress(OSError):
            for entry in self.folder.iterdir():
                if _OURS.fullmatch(entry.name):
                    with contextlib.suppress(OSError):  # Another process may be removing it.
                        size = sum(file.stat().st_size for file in (entry.iterdir() if entry.is_dir() else [entry]))
                        entries.append((entry.stat().st_mtime, size, entry))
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


def check(entry: Path) -> bool:
    """Note the checksums of an entry's new files, and remove its altered ones. Returns whether it can be used."""
    try:
        for file in entry.iterdir():
            if file.suffix != ".crc":
                _check_file(file)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # A read-only cache is still of use.
        os.utime(entry)
    return True


def remove(entry: Path) -> None:
    shutil.rmtree(entry, ignore_errors=True)
    with contextlib.suppress(OSError):
        entry.unlink()


def _check_file(file: Path) -> None:
    """By a CRC, since the enemy is accident and a model has to be checked at every start."""
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    note = file.with_name(f"{file.name}.crc")
    if not note.exists():
        with contextlib.suppress(OSError):
            note.write_bytes(b"%08x" % crc)
    elif note.read_bytes() != b"%08x" % crc:
        file.unlink()
        note.unlink()
