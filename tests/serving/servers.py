"""A server in this process, on a free port of the loopback address."""

import contextlib
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from jaxformers.serving.app import make_app
from jaxformers.serving.listening import make_server, reserve, url_of
from jaxformers.serving.settings import Settings

KEY = "a-key"
PATIENCE = 120
"""Seconds after which a test that waits has failed."""


@contextlib.contextmanager
def serving(runners, **settings):
    """Gives a client that has the server's key. Its `url` is for other clients."""
    server = make_server(make_app(runners, Settings(**{"api_key": KEY} | settings)))
    with reserve("127.0.0.1", 0) as held:
        held.listen()
        thread = threading.Thread(target=server.run, args=([held],), daemon=True)
        with client_of(url_of(held)) as client:
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join(PATIENCE)


def client_of(url):
    client = httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}, timeout=PATIENCE, trust_env=False)
    client.url = url
    return client


def metric(http, name, **labels):
    samples = (one for family in text_string_to_metric_families(http.get("/metrics").text) for one in family.samples)
    return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
