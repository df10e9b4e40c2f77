"""Giving freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """In glibc, no thread reuses what another has freed. XLA's threads free tens of megabytes at a time."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
