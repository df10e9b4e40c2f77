"""Web pages, which a browser lets send requests to a server on its own machine."""

import pytest

from tests.serving.servers import serving

BODY = b'{"inputs": "a"}'
SITE = "http://notes.test:3000"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": SITE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"host": "rebound.test:8000"}, 403),
        ({"host": "rebound.test:8000", "origin": "http://rebound.test:8000"}, 403),
        ({"host": "localhost.rebound.test"}, 403),
        ({"host": "[broken"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_by_default_no_other_site_gets_in(http, headers, status):
    answer = http.post("/embed", content=BODY, headers=headers)
    assert answer.status_code == status and "access-control-allow-origin" not in answer.headers


def test_a_rebound_name_reads_nothing(http):
    for path in ("/v1/models", "/info", "/metrics"):
        assert http.get(path, headers={"host": "rebound.test"}).status_code == 403


def test_a_named_site_gets_cors_and_a_named_host_an_answer(runners):
    with serving(runners, allowed_origins=[SITE], allowed_hosts=["models.test"]) as http:
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        first = http.options("/embed", headers={"origin": SITE, "authorization": "", **asking})
        answer = http.post("/embed", content=BODY, headers={"origin": SITE, "host": "models.test:8000"})
        for one in (first, answer):
            assert (one.status_code, one.headers["access-control-allow-origin"]) == (200, SITE)
        assert http.post("/embed", content=BODY, headers={"origin": "http://notes.test"}).status_code == 403
