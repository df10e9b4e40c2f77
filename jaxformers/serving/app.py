"""The ASGI application: every protocol's routes, and their OpenAPI schema."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from jaxformers import __version__
from jaxformers.runners.runner import Runner
from jaxformers.serving import audio, chat, cohere, completions, openai, responses, tei, tei_tokens
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.endpoint import Endpoint, Places
from jaxformers.serving.exchange import Service, response_of
from jaxformers.serving.gathering import Gatherer
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.operations import operations
from jaxformers.serving.outcomes import refused
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Get, Post
from jaxformers.serving.settings import Settings

ROUTES: list[Get | Post] = [
    route for part in (openai, tei, tei_tokens, chat, completions, responses, audio, cohere) for route in part.ROUTES
]


def make_app(runners: Mapping[str, Runner], settings: Settings) -> FastAPI:
    # A runner batches the calls that wait on it, so any admitted request may need a thread to wait on.
    threads = ThreadPoolExecutor(settings.max_requests, thread_name_prefix="request")
    service = Service(Catalog(runners, settings.aliases), settings, Metrics(), threads, Gatherer(threads))
    routes = [*ROUTES, *operations(service.metrics, lambda: schema)]
    places = Places(settings.max_requests)
    service.metrics.running.set_function(lambda: places.taken)
    endpoints = [Endpoint(route, service, places) for route in routes]
    app = FastAPI(
        title="jaxformers",
        version=__version__,
        openapi_url=None,  # Ours is behind the key.
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Its logs would quote requests.
        exception_handlers={HTTPException: functools.partial(_no_route, routes)},
    )
    app.router.routes += endpoints
    schema = _finished(app.openapi(), settings)
    for endpoint in endpoints:
        endpoint.allow_head()
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    return app


def _finished(schema: dict[str, Any], settings: Settings) -> dict[str, Any]:
    # pydantic takes a union's members to exclude each other, but a body for `/` may fit several.
    any_body = schema["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    any_body["anyOf"] = any_body.pop("oneOf")
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"key": []}] if settings.api_key else []}


async def _no_route(routes: list[Get | Post], request: Request, error: Any) -> Response:
    """For an unknown path, or a known one with the wrong method."""
    path = request.scope["path"]
    likeliest = openai.error_shape if path.startswith("/v1/") else tei.error_shape
    error_shape = next((route.error_shape for route in routes if route.path == path), likeliest)
    message = f"There is no route {request.method} {path:.100}. /openapi.json lists the routes."
    response = response_of(refused(Refusal(error.status_code, message), error_shape))
    response.headers.update(error.headers or {})
    return response
