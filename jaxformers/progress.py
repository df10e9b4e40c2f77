"""The bar that a long call shows."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 3


@contextlib.contextmanager
def progress(
    total: int, unit: str = "text", task: str | None = None, *, is_quiet: bool = False
) -> Iterator[Callable[[int], object]]:
    """Gives `advance(count)`. The bar appears only in a terminal or a notebook, once a call has lasted a while."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if total < 2 or not watched or is_quiet:
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=task, total=total, unit=unit, delay=_QUIET_SECONDS, leave=False) as bar:
        yield bar.update
