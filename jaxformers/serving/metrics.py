"""What `/metrics` reports. Every label comes from a fixed set, and none from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jaxformers.serving.routes import Work

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("jaxformers_requests", "Requests that ended.", ["route", "status"], registry=registry)
        self.running = Gauge("jaxformers_requests_running", "Requests admitted and not ended.", registry=registry)
        self.seconds = Histogram(
            "jaxformers_request_seconds", "A request's duration.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.first_event_seconds = Histogram(
            "jaxformers_first_event_seconds", "The wait for a stream's start.", buckets=_SECONDS, registry=registry
        )
        self.tokens = Counter("jaxformers_tokens", "Tokens of answers.", ["model", "direction"], registry=registry)

    def count_tokens(self, work: Work) -> None:
        self.tokens.labels(work.model_name, "read").inc(work.tokens_read)
        if work.tokens_written:
            self.tokens.labels(work.model_name, "written").inc(work.tokens_written)
