"""Giving freed memory back to the system."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def trimmed_heap() -> Iterator[None]:
    """Around a compilation. Its threads reuse nothing that others have freed, and free tens of megabytes themselves."""
    _trim()
    yield
    _trim()


def _trim() -> None:
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
