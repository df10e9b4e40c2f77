"""One admitted request: a thread does its work, and the answer goes out whole or as events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

from fastapi import Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from jaxformers.serving.catalog import Catalog
from jaxformers.serving.gathering import SHORT_BYTES, Gatherer, Order
from jaxformers.serving.listening import SHUTDOWN_SECONDS
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.outcomes import CLIENT_LEFT, Outcome, as_json, outcome_of
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.settings import Settings

_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Service(NamedTuple):
    """What all requests share."""

    catalog: Catalog
    settings: Settings
    metrics: Metrics
    threads: Executor
    gatherer: Gatherer


def response_of(outcome: Outcome) -> Response:
    return Response(outcome.content, outcome.status, _REFUSAL_HEADERS.get(outcome.status), outcome.media_type)


class Exchange(Response):
    """Sending it lasts as long as the thread's work does, even if the client leaves. So long it holds its place."""

    STATUS = "jaxformers.status"
    """The key of the scope that gets the status for the metrics."""

    def __init__(self, service: Service, route: Post, body: Any, size: int) -> None:
        self._service, self._route, self._body, self._size = service, route, body, size
        self._start, self.background = time.perf_counter(), None
        # Unbounded, so that a slow reader never holds the model up. The limit on new tokens bounds it.
        self._reports: asyncio.Queue[ServerSentEvent | Outcome] = asyncio.Queue()
        self._outcome: Outcome | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._begin()
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, work))
        try:
            first = await self._next()
            watcher.cancel()
            if first is not None:
                await self._stream(first, scope, receive, send)
                work.is_cancelled = True  # In case the stream ended early.
            has_left = first is None and work.is_cancelled
            # A client may hang up on the last event, before the work reports. Only one that missed some has left.
            while self._outcome is None:
                has_left |= await self._next() is not None
        except asyncio.CancelledError:
            work.is_cancelled = True
            raise
        finally:
            watcher.cancel()
        scope[self.STATUS] = CLIENT_LEFT if has_left else self._outcome.status
        if scope[self.STATUS] == 200:
            self._service.metrics.count_tokens(work)
        if first is None and not has_left:
            await response_of(self._outcome)(scope, receive, send)

    def _begin(self) -> Work:
        route, service, loop = self._route, self._service, asyncio.get_running_loop()

        def report(news: ServerSentEvent | Outcome) -> None:
            loop.call_soon_threadsafe(self._reports.put_nowait, news)

        def emit(value: Any) -> None:
            data = value if isinstance(value, str) else as_json(value).decode()
            report(ServerSentEvent(data, event=value.get("type") if isinstance(value, dict) else None, sep="\n"))

        def answer() -> Any:
            work.check()
            return route.answer(self._body, work)

        work = Work(service.catalog, service.settings, emit)
        if route.is_gathered and self._size <= SHORT_BYTES:
            service.gatherer.add(Order(route, answer, work, self._size, self._reports.put_nowait), loop)
        else:
            service.threads.submit(lambda: report(outcome_of(route, answer)))
        return work

    async def _next(self) -> ServerSentEvent | None:
        """None once the work is over."""
        report = await self._reports.get()
        if isinstance(report, Outcome):
            self._outcome = report
            return None
        return report

    async def _stream(self, first: ServerSentEvent, scope: Scope, receive: Receive, send: Send) -> None:
        async def events() -> AsyncIterator[ServerSentEvent]:
            yield first
            while event := await self._next():
                yield event
            if self._outcome is not None and self._outcome.status != 200:
                yield ServerSentEvent(self._outcome.content.decode(), sep="\n")

        self._service.metrics.first_event_seconds.observe(time.perf_counter() - self._start)
        patience = self._service.settings.patience_seconds
        response = EventSourceResponse(
            events(), sep="\n", send_timeout=patience, shutdown_grace_period=SHUTDOWN_SECONDS
        )
        with contextlib.suppress(OSError):  # The reader has stalled, or is gone.
            await response(scope, receive, send)


async def _cancel_on_disconnect(receive: Receive, work: Work) -> None:
    await receive()  # After the body, no other message can come.
    work.is_cancelled = True
