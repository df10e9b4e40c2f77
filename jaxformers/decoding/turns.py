"""Threads that share an engine. None is kept for it: whichever caller is waiting for tokens takes the next step."""

import threading
from collections.abc import Callable, Generator

from jaxformers.batching.calls import Call, current_call
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.jobs import Job, Request


class SharedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._news = threading.Condition()
        self._is_busy = False

    def follow(self, job: Job) -> Generator[Request, None, None]:
        """Run `job`, giving a request whenever it has grown or ended. To stop reading is to cancel it."""
        call = current_call() or Call()
        call.wake = self._wake
        try:
            self.engine.add(job)
            while not job.is_over or job.changed:
                self._wait(lambda: job.is_over or bool(job.changed) or call.is_cancelled)
                call.check()
                while job.changed:
                    yield job.changed.popleft()
        finally:
            if not job.is_over:
                self._cancel(job)
        if job.error is not None:
            raise job.error

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        while True:
            has_turn = False
            try:
                with self._news:
                    self._news.wait_for(lambda: is_ready() or not self._is_busy)
                    if is_ready():
                        return
                    has_turn = self._is_busy = True
                self.engine.step()
            finally:
                if has_turn:
                    self._end_turn()

    def _cancel(self, job: Job) -> None:
        """It never waits for a turn: the collector may close a stream on the very thread that has it."""
        with self._news:
            self.engine.cancel(job)
            if not self._is_busy:
                self._is_busy = True
                self._end_turn()

    def _end_turn(self) -> None:
        with self._news:
            try:
                self.engine.tidy()
            finally:
                self._is_busy = False
                self._news.notify_all()

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()
