"""The routes for whoever runs the server: health, metrics and the OpenAPI schema."""

from collections.abc import Callable
from typing import Any

from prometheus_client import generate_latest

from jaxformers.serving.catalog import Catalog
from jaxformers.serving.metrics import Metrics
from jaxformers.serving.routes import Get
from jaxformers.serving.settings import Settings
from jaxformers.serving.tei import error_shape


def operations(metrics: Metrics, openapi: Callable[[], Any]) -> list[Get]:
    def health(catalog: Catalog, settings: Settings) -> Any:
        """Answers once the models are loaded and compiled."""
        return {"status": "ok"}

    def report(catalog: Catalog, settings: Settings) -> bytes:
        """Counts and durations, for Prometheus."""
        return generate_latest(metrics.registry)

    def schema(catalog: Catalog, settings: Settings) -> Any:
        """This description of the routes."""
        return openapi()

    return [
        Get("/health", health, dict[str, str], error_shape, is_open=True),
        Get("/metrics", report, bytes, error_shape, media_type="text/plain; version=0.0.4"),
        Get("/openapi.json", schema, dict[str, Any], error_shape),
    ]
