"""Sharing one model among callers. They hand work in and wait for it, and the first of them does the work of all.

No thread is kept for this, so nothing runs while nobody waits, and a lone caller never changes threads.
"""

import threading
from collections.abc import Callable


class Cancelled(Exception):
    """Ends a call that is no longer wanted."""


class Turns:
    def __init__(self) -> None:
        # Reentrant, since the collector may close a stream on the very thread that holds it.
        self._lock = threading.RLock()
        self._waiters: dict[threading.Event, Callable[[], bool]] = {}
        """In order of arrival, each with what it waits for."""

    def take(self, step: Callable[[], None], until: Callable[[], bool]) -> None:
        """Return once `until()` holds. Meanwhile this thread, or another that waits, calls `step` again and again."""
        woken = threading.Event()
        try:
            with self._lock:
                self._waiters[woken] = until
            while not until():
                with self._lock:
                    has_turn = next(iter(self._waiters)) is woken
                if has_turn:
                    step()
                    self._wake()
                else:
                    woken.wait()
                    woken.clear()
        finally:  # Also after Ctrl-C, which must leave nobody waiting.
            with self._lock:
                self._waiters.pop(woken, None)
                self._wake()

    def take_if_idle(self, step: Callable[[], None]) -> None:
        """One `step`, unless others are taking steps anyway."""
        left = [step]
        if not self._waiters:
            self.take(lambda: left.pop()(), until=lambda: not left or len(self._waiters) > 1)

    def _wake(self) -> None:
        """Only whoever has the turn, and those whose wait is over."""
        with self._lock:
            for place, (woken, until) in enumerate(list(self._waiters.items())):
                if not woken.is_set() and (place == 0 or until()):
                    woken.set()
