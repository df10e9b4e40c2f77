"""Requests drawn from the server's own OpenAPI schema never make it fail, and its answers meet that schema."""

import collections
import json

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

import jaxformers as jf
from jaxformers.serving.app import ROUTES
from jaxformers.serving.routes import Post
from tests.serving.servers import serving

PATHS = [route.path for route in ROUTES if isinstance(route, Post) and not route.is_upload]
ENDS_OF_A_RESPONSE = ("event: response.completed", "event: response.incomplete")
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def http(runners, checkpoint):
    """Small limits keep the shapes to compile few."""
    runners = runners | {"splade": jf.Embedder(checkpoint("bert").folder, pooling="splade")}
    with serving(runners, max_inputs=4, max_new_tokens=64, accept_token_ids=True) as client:
        yield client


def assert_as_described(answer, described, path):
    (operation,) = described["paths"][path].values()
    content = operation["responses"]["200" if answer.is_success else "4XX"]["content"]
    jsonschema.validate(answer.json(), content["application/json"]["schema"] | {"components": described["components"]})


def test_the_schema_describes_answers(http):
    described = http.get("/openapi.json").json()
    for path in ("/info", "/v1/models", "/health"):
        assert_as_described(http.get(path), described, path)
        assert http.head(path).is_success
    with pytest.raises(jsonschema.ValidationError):
        assert_as_described(http.get("/info"), described, "/v1/chat/completions")


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_no_request_gets_a_5xx(http, path):
    described = http.get("/openapi.json").json()
    schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    statuses = collections.Counter()

    def send(body):
        answer = http.post(path, content=json.dumps(body))
        assert answer.status_code in (200, 400, 404, 413, 422, 424), answer.text
        if answer.headers["content-type"].startswith("text/event-stream"):
            assert answer.text.strip().rpartition("\n\n")[2].startswith(("data: [DONE]", *ENDS_OF_A_RESPONSE))
        else:
            assert_as_described(answer, described, path)
        statuses[answer.status_code] += 1

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(from_schema(schema | {"components": described["components"]}), st.data())
    def check(body, data):
        send(body)
        if body.get("model") or path == "/embed_sparse":
            send(body := body | {"model": "splade" if path == "/embed_sparse" else None})
        send(body | {data.draw(st.sampled_from(sorted(body))): data.draw(ANY_JSON)})

    check()
    assert statuses[200] and statuses[400]
