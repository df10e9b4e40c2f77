"""What a long wait shows. It appears only in a terminal or a notebook, once the wait has lasted a while."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_QUIET_SECONDS = 2


@contextlib.contextmanager
def progress(
    total: int, unit: str = "text", task: str | None = None, *, is_quiet: bool = False
) -> Iterator[Callable[[int], object]]:
    """Gives `advance(count)`."""
    if total < 2 or is_quiet or not _is_watched():
        yield lambda count: None
        return
    with _bar(desc=task, total=total, unit=unit) as bar:
        yield bar.update


@contextlib.contextmanager
def waiting(task: str) -> Iterator[None]:
    """For work that has no parts to count: a clock, which another thread moves."""
    if not _is_watched():
        yield
        return
    is_over = threading.Event()

    def tick() -> None:
        while not is_over.wait(_QUIET_SECONDS / 4):
            bar.update()

    with _bar(desc=task, bar_format="{desc}: {elapsed}", miniters=1) as bar:
        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            is_over.set()
            clock.join()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _bar(**options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(**options, delay=_QUIET_SECONDS, leave=False)
