"""Files whose content gets run: only this user can have written one, and it is whole or else passed over."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def write_private(path: Path, content: bytes) -> None:
    """Does nothing where it cannot. Of two writers, the later one's file stays."""
    with contextlib.suppress(OSError):
        descriptor, name = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)  # For its owner alone.
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(_digest(path, content) + content)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)


def read_private(path: Path) -> bytes | None:
    try:
        status = path.lstat()
        if not _is_private(status):
            return None
        with path.open("rb") as stream:
            if not os.path.samestat(status, os.fstat(stream.fileno())):
                return None
            digest, content = stream.read(_DIGEST_BYTES), stream.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A read-only cache is still of use.
        os.utime(path)
    return content if digest == _digest(path, content) else None


def _is_private(status: os.stat_result) -> bool:
    others_may_write = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return stat.S_ISREG(status.st_mode) and not others_may_write


def _digest(path: Path, content: bytes) -> bytes:
    """With the name, so that a sound file in another's place does not pass."""
    return hashlib.sha256(path.name.encode() + content).digest()
