"""What a cache entry depends on. Each function's result changes when its subject does."""

import functools
import hashlib
import platform
from pathlib import Path

import jaxformers

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("vendor_id", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")


@functools.cache
def processor() -> tuple[str, ...]:
    """Compiled programs use every instruction that the CPU has, and machines can share a home folder."""
    try:
        lines = _CPU_INFO.read_text().splitlines()
    except OSError:
        lines = []
    described = sorted({line for line in lines if line.startswith(_CPU_FIELDS)})
    return (platform.machine(), *(described or [platform.processor(), platform.node()]))


@functools.cache
def package() -> str:
    """The code, native kernels and calibration text. Installs from git differ under one version number."""
    digest = hashlib.sha256()
    for path in _package_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def package_times() -> list[int]:
    """Quicker, to tell whether this install changes while it runs."""
    return [path.stat().st_mtime_ns if path.exists() else 0 for path in _package_files()]


def _package_files() -> list[Path]:
    return sorted(path for path in Path(jaxformers.__file__).parent.rglob("*") if path.suffix in (".py", ".so", ".txt"))


def file(path: Path) -> tuple[object, ...]:
    """Without reading it. The change time moves even when a copy restores the modification time."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
