"""A server's hold on one call of a runner: what the call has read and written, and a way to end it."""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_current: contextvars.ContextVar["Call"] = contextvars.ContextVar("call")


class Cancelled(Exception):
    """Ends a runner's method whose `Call` was cancelled."""


class Piece(NamedTuple):
    """What one of `generate`'s results has gained. A result's pieces join to its text and its logprobs."""

    number: int
    """The result's place among all of the call's, prompt by prompt."""
    text: str
    logprobs: list[Any] | None


class Call:
    """`call.run(runner.method, ...)` is that method's call, which another thread may cancel."""

    def __init__(self, *, on_piece: Callable[[Piece], object] | None = None, cuts_texts: bool = True) -> None:
        """`on_piece` runs on the calling thread. Without `cuts_texts`, a text past the model's limit is an error."""
        self.on_piece, self.cuts_texts = on_piece, cuts_texts
        self.tokens_read = 0
        """Of the inputs or prompts, each counted once."""
        self.is_cancelled = False
        self.wake: Callable[[], object] = lambda: None
        """Set by whatever the call waits on."""

    def run(self, method: Callable[..., T], *arguments: Any, **options: Any) -> T:
        self.check()
        token = _current.set(self)
        try:
            return method(*arguments, **options)
        finally:
            _current.reset(token)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.wake()

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled


def current_call() -> Call | None:
    return _current.get(None)
