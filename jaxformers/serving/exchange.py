"""One admitted request: its body comes in, a thread does its work, and the answer goes out whole or as events."""

import asyncio
import time
from concurrent.futures import Executor
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxformers.serving.bodies import parse
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.gathering import SHORT_BYTES, Gatherer, Order
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.outcomes import CLIENT_LEFT, Outcome, as_json, outcome_of
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.settings import Settings

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]
_REFUSAL_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Service(NamedTuple):
    """What all requests share."""

    catalog: Catalog
    settings: Settings
    metrics: Metrics
    threads: Executor
    gatherer: Gatherer


def header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")


def json_response(status: int, content: bytes) -> Response:
    return Response(content, status, _REFUSAL_HEADERS.get(status), "application/json")


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._start = time.perf_counter()
        # Unbounded, so that a slow reader never holds the model up. The limit on new tokens bounds it.
        self._reports: asyncio.Queue[bytes | Outcome] = asyncio.Queue()
        self._is_streaming = False

    async def run(self, route: Post, form: TypeAdapter[Any]) -> int:
        """Answer, and return the status. It lasts as long as the thread's work does, even if the client leaves."""
        content = await self._read_body()
        if content is None:
            return CLIENT_LEFT
        loop = asyncio.get_running_loop()

        def report(news: bytes | Outcome) -> None:
            loop.call_soon_threadsafe(self._reports.put_nowait, news)

        work = Work(self._service.catalog, self._service.settings, lambda value: report(_event(as_json(value))))

        def answer() -> Any:
            work.check()
            return route.answer(parse(form, content), work)

        if route.is_gathered and len(content) <= SHORT_BYTES:
            self._service.gatherer.add(Order(route, answer, work, len(content), self._reports.put_nowait), loop)
        else:
            self._service.threads.submit(lambda: report(outcome_of(route, answer)))
        watcher = asyncio.create_task(self._cancel_on_disconnect(work))
        try:
            outcome = await self._relay_events(work)
        except asyncio.CancelledError:
            work.is_cancelled = True
            raise
        finally:
            watcher.cancel()
        if work.is_cancelled:
            return CLIENT_LEFT
        if outcome.status == 200:
            self._service.metrics.count_tokens(work)
        if self._is_streaming:
            await self._write(_event(b"[DONE]" if outcome.status == 200 else outcome.content), work, more=False)
        else:
            await json_response(*outcome)(self._scope, self._receive, self._send)
        return outcome.status

    async def _read_body(self) -> bytes | None:
        settings, parts, size = self._service.settings, [], 0
        _check_size(int(header(self._scope, b"content-length") or 0), settings)
        try:
            async with asyncio.timeout(settings.patience_seconds):
                while (message := await self._receive())["type"] == "http.request":
                    parts.append(message.get("body", b""))
                    size += len(parts[-1])
                    _check_size(size, settings)
                    if not message.get("more_body"):
                        return b"".join(parts)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {settings.patience_seconds:g} seconds.") from None
        return None

    async def _cancel_on_disconnect(self, work: Work) -> None:
        await self._receive()  # After the body, no other message can come.
        work.is_cancelled = True

    async def _relay_events(self, work: Work) -> Outcome:
        events: list[bytes] = []
        while True:
            report = await self._reports.get()
            if not isinstance(report, Outcome):
                events.append(report)
            if events and self._reports.empty():
                await self._write(b"".join(events), work, more=True)
                events = []
            if isinstance(report, Outcome):
                return report

    async def _write(self, content: bytes, work: Work, *, more: bool) -> None:
        if work.is_cancelled:
            return
        try:
            async with asyncio.timeout(self._service.settings.patience_seconds):
                if not self._is_streaming:
                    self._is_streaming = True
                    self._service.metrics.first_event_seconds.observe(time.perf_counter() - self._start)
                    await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await self._send({"type": "http.response.body", "body": content, "more_body": more})
        except TimeoutError:
            work.is_cancelled = True


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_mb * 1_000_000:
        raise Refusal(413, f"The body is over the limit of {settings.max_body_mb} MB. Send several requests.")


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
