"""Requests drawn from the server's own OpenAPI schema never make it fail."""

import collections
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from jaxformers.serving import cohere, completions, openai, tei
from jaxformers.serving.routes import Post
from tests.serving.servers import serving

PATHS = [route.path for each in (openai, completions, tei, cohere) for route in each.ROUTES if isinstance(route, Post)]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def http(runners):
    """Small limits keep the shapes to compile few."""
    with serving(runners, max_inputs=4, max_new_tokens=64, accept_token_ids=True) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_no_request_gets_a_5xx(http, path):
    described = http.get("/openapi.json").json()
    schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    statuses = collections.Counter()

    def send(body):
        answer = http.post(path, content=json.dumps(body))
        assert answer.status_code in (200, 400, 404, 413, 422), answer.text
        if answer.headers["content-type"].startswith("text/event-stream"):
            assert answer.text.endswith("data: [DONE]\n\n")
        else:
            assert answer.json()
        statuses[answer.status_code] += 1

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(from_schema(schema | {"components": described["components"]}), st.data())
    def check(body, data):
        send(body)
        if body.get("model"):
            send(body := body | {"model": None})
        send(body | {data.draw(st.sampled_from(sorted(body))): data.draw(ANY_JSON)})

    check()
    assert statuses[200] and statuses[400]
