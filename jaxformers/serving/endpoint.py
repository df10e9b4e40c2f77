"""A route as FastAPI runs it: behind the checks on access and the limits, and with its protocol's errors."""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Annotated, Any, cast, get_type_hints

import fastapi
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import ValidationError, from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxformers.serving.access import check_key, check_media_type, check_sender, header
from jaxformers.serving.bodies import described
from jaxformers.serving.exchange import Exchange, Service, response_of
from jaxformers.serving.outcomes import CLIENT_LEFT, as_json, refused
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Get, Post
from jaxformers.serving.settings import Settings


class Places:
    """Counts the admitted requests. Only the event loop touches it."""

    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0

    def __enter__(self) -> None:
        if self.taken >= self.count:
            message = f"The server is at its limit of {self.count} requests at once. Try again shortly."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self.taken += 1

    def __exit__(self, *error: object) -> None:
        self.taken -= 1


class Endpoint(APIRoute):
    def __init__(self, route: Get | Post, service: Service, places: Places) -> None:
        self._route, self._service, self._places = route, service, places
        self._is_open = isinstance(route, Get) and route.is_open
        self._seconds = service.metrics.seconds.labels(route.path)
        answers: dict[int | str, Any] = {
            200: {"description": "The answer."},
            "4XX": {
                "description": "Why the request was refused.",
                "model": get_type_hints(route.error_shape)["return"],
            },
        }
        if isinstance(route, Post) and route.events:
            answers[200]["content"] = {"text/event-stream": {"schema": {"type": "string", "description": route.events}}}
        if isinstance(route, Post) and route.is_upload:
            answers[200].setdefault("content", {})["text/plain"] = {"schema": {"type": "string"}}
        is_json = route.answers is not bytes
        super().__init__(
            route.path,
            self._getter(route) if isinstance(route, Get) else self._poster(route),
            methods=["GET" if isinstance(route, Get) else "POST"],
            name=route.answer.__name__,
            summary=inspect.getdoc(route.answer),
            response_model=route.answers if is_json else None,
            response_class=fastapi.responses.JSONResponse if is_json else fastapi.responses.PlainTextResponse,
            responses=answers,
            openapi_extra={"security": []} if self._is_open else None,
            strict_content_type=False,  # `check_media_type` refuses what a web page could send.
        )

    def allow_head(self) -> None:
        """Once the schema has been written, which need not list these."""
        if isinstance(self._route, Get):
            self.methods = {"GET", "HEAD"}

    def _getter(self, route: Get) -> Callable[..., Any]:
        async def get(**parts_of_the_path: str) -> fastapi.Response:
            value = route.answer(self._service.catalog, self._service.settings, **parts_of_the_path)
            return fastapi.Response(value if isinstance(value, bytes) else as_json(value), media_type=route.media_type)

        parts = list(inspect.signature(route.answer).parameters.values())[2:]
        get.__signature__ = inspect.Signature(parts)  # type: ignore[attr-defined]
        return get

    def _poster(self, route: Post) -> Callable[..., Any]:
        async def post(body: Any, request: fastapi.Request) -> Exchange:
            return Exchange(self._service, route, body, len(await request.body()))

        source = fastapi.Form(media_type="multipart/form-data") if route.is_upload else fastapi.Body()
        post.__annotations__["body"] = Annotated[route.body, source]
        return post

    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, fastapi.Response]]:
        parse = super().get_route_handler()

        async def parse_within_limits(given: fastapi.Request) -> fastapi.Response:
            request = _Request(given.scope, given.receive)
            if isinstance(self._route, Post):
                await request.read(self._service.settings, self._route.is_upload)
            try:
                return await parse(request)
            except RequestValidationError as error:
                raise described([fault | {"loc": fault["loc"][1:]} for fault in error.errors()]) from None
            except HTTPException as error:
                raise Refusal(400, f"The form cannot be read: {error.detail}") from None

        return parse_within_limits

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, settings = time.perf_counter(), self._service.settings
        try:
            check_sender(scope, settings)
            check_key(scope, None if self._is_open else settings.api_key)
            if isinstance(self._route, Get):
                await super().handle(scope, receive, send)
            else:
                check_media_type(scope, self._route.is_upload)
                with self._places:
                    is_short = self._route.is_gathered and scope["method"] == "POST"
                    await (self._handle_quickly if is_short else super().handle)(scope, receive, send)
            status = scope.get(Exchange.STATUS, 200)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Refusal as refusal:
            status = refusal.status
            await response_of(refused(refusal, self._route.error_shape))(scope, receive, send)
        self._service.metrics.requests.labels(self._route.path, status).inc()
        self._seconds.observe(time.perf_counter() - start)

    async def _handle_quickly(self, scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's way to a body takes a tenth of the time that embedding a sentence does."""
        route, request = cast(Post, self._route), _Request(scope, receive)
        await request.read(self._service.settings)
        try:
            body = route.body.model_validate(await request.json())
        except ValidationError as error:
            raise described(error.errors()) from None
        await Exchange(self._service, route, body, len(await request.body()))(scope, receive, send)


class _Request(fastapi.Request):
    async def read(self, settings: Settings, is_upload: bool = False) -> None:
        parts, size, most = [], 0, settings.max_audio_mb if is_upload else settings.max_body_mb
        _check_size(int(header(self.scope, b"content-length") or 0), most)
        try:
            async with asyncio.timeout(settings.patience_seconds):
                async for part in self.stream():
                    parts.append(part)
                    _check_size(size := size + len(part), most)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {settings.patience_seconds:g} seconds.") from None
        self._content = b"".join(parts)
        if is_upload:
            self.stream = self._replayed  # type: ignore[method-assign]
            return
        try:  # Python's own parser lets through what could not be written back: NaN, half a character, any depth.
            self._value = from_json(self._content, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is no valid JSON: {error}.") from None

    async def _replayed(self) -> AsyncGenerator[bytes]:
        yield self._content

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._value


def _check_size(size: int, most_mb: int) -> None:
    if size > most_mb * 1_000_000:
        raise Refusal(413, f"The body is over the limit of {most_mb} MB. Send several requests.")
