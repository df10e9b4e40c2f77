"""The ASGI application: every protocol's routes, behind the checks on access and the limit on requests."""

import functools
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from jaxformers.runners.runner import Runner
from jaxformers.serving import cohere, completions, openai, tei
from jaxformers.serving.access import check_key, check_media_type, check_sender
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.exchange import Exchange, Service, json_response
from jaxformers.serving.gathering import Gatherer
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.operations import operations
from jaxformers.serving.outcomes import as_json, refused
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Get, Post
from jaxformers.serving.settings import Settings


def make_app(runners: Mapping[str, Runner], settings: Settings) -> Starlette:
    # A runner batches the calls that wait on it, so any admitted request may need a thread to wait on.
    threads = ThreadPoolExecutor(settings.max_requests, thread_name_prefix="request")
    service = Service(Catalog(runners, settings.aliases), settings, Metrics(), threads, Gatherer(threads))
    routes: list[Get | Post] = [*openai.ROUTES, *tei.ROUTES, *completions.ROUTES, *cohere.ROUTES]
    routes += operations(routes, service.metrics)
    places = _Places(settings.max_requests)
    service.metrics.running.set_function(lambda: places.taken)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
    return Starlette(
        middleware=[cors] if settings.allowed_origins else [],
        routes=[
            Route(route.path, _Endpoint(route, service, places), methods=["GET" if isinstance(route, Get) else "POST"])
            for route in routes
        ],
        exception_handlers={HTTPException: functools.partial(_no_route, routes)},
    )


class _Places:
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


class _Endpoint:
    def __init__(self, route: Get | Post, service: Service, places: _Places) -> None:
        self._route, self._service, self._places = route, service, places
        self._form: TypeAdapter[Any] = TypeAdapter(route.body if isinstance(route, Post) else None)
        self._key = None if isinstance(route, Get) and route.is_open else service.settings.api_key
        self._seconds = service.metrics.seconds.labels(route.path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        try:
            check_sender(scope, self._service.settings)
            check_key(scope, self._key)
            status = await self._answer(scope, receive, send)
        except Refusal as refusal:
            status = refusal.status
            await json_response(*refused(refusal, self._route.error_shape))(scope, receive, send)
        self._service.metrics.requests.labels(self._route.path, status).inc()
        self._seconds.observe(time.perf_counter() - start)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> int:
        route, service = self._route, self._service
        if isinstance(route, Post):
            check_media_type(scope)
            with self._places:
                return await Exchange(service, scope, receive, send).run(route, self._form)
        value = route.answer(service.catalog, service.settings, **scope["path_params"])
        content = value if isinstance(value, bytes) else as_json(value)
        await Response(content, media_type=route.media_type)(scope, receive, send)
        return 200


async def _no_route(routes: list[Get | Post], request: Request, error: Any) -> Response:
    """For an unknown path, or a known one with the wrong method."""
    path = request.scope["path"]
    likeliest = openai.error_shape if path.startswith("/v1/") else tei.error_shape
    error_shape = next((route.error_shape for route in routes if route.path == path), likeliest)
    message = f"There is no route {request.method} {path:.100}. /openapi.json lists the routes."
    response = json_response(*refused(Refusal(error.status_code, message), error_shape))
    response.headers.update(error.headers or {})
    return response
