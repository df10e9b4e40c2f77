"""Giving freed memory back to the system.

glibc keeps what is freed in up to eight arenas a core. A batch's cache is made anew, by whichever thread has the turn,
each time that its shape changes. So a busy server would come to hold several caches' worth that nothing uses.
"""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

_SECONDS_BETWEEN_TRIMS = 5.0


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    has_ended = threading.Event()

    def trim_until_the_end() -> None:
        trim = ctypes.CDLL(None).malloc_trim
        while not has_ended.wait(_SECONDS_BETWEEN_TRIMS):
            trim(0)

    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=trim_until_the_end, name="trim", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
