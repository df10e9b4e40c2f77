"""The routes for whoever runs the server: health, metrics and the OpenAPI schema."""

import inspect
from collections.abc import Sequence
from typing import Any

from prometheus_client import generate_latest
from pydantic import TypeAdapter
from starlette.routing import compile_path

from jaxformers import __version__
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.routes import Get, Post
from jaxformers.serving.settings import Settings
from jaxformers.serving.tei import error_shape

_RESPONSES = {
    "200": {"description": "The answer, in the form of the route's protocol."},
    "4XX": {"description": "Why the request was refused, in the protocol's shape for errors."},
}


def operations(others: Sequence[Get | Post], metrics: Metrics) -> list[Get]:
    def health(catalog: Catalog, settings: Settings) -> Any:
        """Answers once the models are loaded and compiled."""
        return {"status": "ok"}

    def report(catalog: Catalog, settings: Settings) -> bytes:
        """Counts and durations, for Prometheus."""
        return generate_latest(metrics.registry)

    def schema(catalog: Catalog, settings: Settings) -> Any:
        """This description of the routes."""
        return described | {"security": [{"key": []}] if settings.api_key else []}

    routes = [
        Get("/health", health, error_shape, is_open=True),
        Get("/metrics", report, error_shape, media_type="text/plain; version=0.0.4"),
        Get("/openapi.json", schema, error_shape),
    ]
    described = _openapi([*others, *routes])
    return routes


def _openapi(routes: Sequence[Get | Post]) -> dict[str, Any]:
    bodies, shared = TypeAdapter.json_schemas(
        [(route.path, "validation", TypeAdapter(route.body)) for route in routes if isinstance(route, Post)],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Any] = {}
    for route in routes:
        operation: dict[str, Any] = {"summary": inspect.getdoc(route.answer), "responses": _RESPONSES}
        if isinstance(route, Post):
            body = bodies[route.path, "validation"]
            # pydantic takes a union's members to exclude each other, but a body for `/` may fit several.
            content = {"application/json": {"schema": {"anyOf": body["oneOf"]} if "oneOf" in body else body}}
            paths[route.path] = {"post": operation | {"requestBody": {"required": True, "content": content}}}
            continue
        if route.is_open:
            operation["security"] = []
        _, path, parts = compile_path(route.path)
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parts]
        paths[path] = {"get": operation | {"parameters": parameters}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxformers", "version": __version__},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
