"""How many threads compute on a CPU."""

import functools
import os

from jaxformers.errors import InputError

VARIABLE, MOST_THREADS = "JAXFORMERS_THREADS", 256  # XLA's pool has no more.


@functools.cache
def thread_count() -> int:
    """The user's number, or one for each core that the affinity mask and a container's quota leave."""
    if given := os.environ.get(VARIABLE):
        if not (given.isdecimal() and 1 <= int(given) <= MOST_THREADS):
            raise InputError(f"{VARIABLE} must be a whole number from 1 to {MOST_THREADS}, not {given!r}.")
        return int(given)
    import loky

    return min(loky.cpu_count(), MOST_THREADS)


def size_xlas_pool() -> None:
    """XLA reads this as JAX starts. By itself it follows the affinity mask, but no quota."""
    in_mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if thread_count() < in_mask or os.environ.get(VARIABLE):
        os.environ["PJRT_NPROC"] = str(thread_count())
