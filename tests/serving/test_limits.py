"""The key, the limits, and clients that are slow or gone."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxformers as jf
from jaxformers.decoding.streaming import Piece
from jaxformers.replies.parser import Parts
from jaxformers.serving import exchange, generating
from tests.serving.servers import KEY, PATIENCE, metric, serving, wait_until
from tests.tiny import assert_close

MESSAGE_OF = {
    "/v1/embeddings": lambda body: body["error"]["message"],
    "/v1/completions": lambda body: body["error"]["message"],
    "/v1/chat/completions": lambda body: body["error"]["message"],
    "/": lambda body: body["error_type"] and body["error"],
    "/embed": lambda body: body["error_type"] and body["error"],
    "/rerank": lambda body: body["error_type"] and body["error"],
    "/predict": lambda body: body["error_type"] and body["error"],
    "/v1/rerank": lambda body: body["detail"],
    "/v2/rerank": lambda body: body["message"],
}


def begin(http, path, body, missing=0):
    """A connection that has sent a request, or all but its last bytes, and reads nothing."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
    head += f"content-length: {len(content) + missing}"
    connection = socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE)
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


def running(http):
    return metric(http, "jaxformers_requests_running")


@pytest.fixture
def held(runners, monkeypatch):
    """Holds up the tokenizing of the embedder's texts, as a very long one would, until it is set."""
    release, codec = threading.Event(), runners["embedder"].tokenizer._codec
    encode = codec.encode_rows
    monkeypatch.setattr(
        codec, "encode_rows", lambda *given, **named: release.wait(PATIENCE) and encode(*given, **named)
    )
    yield release
    release.set()


def test_the_key_guards_every_route_but_health(http):
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for given in ("", "Bearer other", f"Basic {KEY}", b"Bearer \xff"):
            answer = http.request(*methods, path, headers={"authorization": given})
            assert answer.status_code == (200 if path == "/health" else 401), path


@pytest.mark.parametrize("path", MESSAGE_OF)
def test_bad_bodies_are_refused_in_the_protocols_shape(http, path):
    for content in (b"", b"{", b"[]", b"{}", b"\xff", b'{"input": "\\ud800"}', b"[" * 10_000, b'{"top_n": NaN}'):
        answer = http.post(path, content=content)
        assert answer.status_code == 400 and MESSAGE_OF[path](answer.json())
    answer = http.get(path)
    assert (answer.status_code, answer.headers["allow"]) == (405, "POST") and MESSAGE_OF[path](answer.json())


def test_past_a_limit_comes_a_413(runners):
    texts = ["a"] * 4
    requests = [
        ("/v1/embeddings", {"input": texts}, "limit is 3"),
        ("/embed", {"inputs": texts}, "limit is 3"),
        ("/rerank", {"query": "a", "texts": texts}, "limit is 3"),
        ("/v2/rerank", {"query": "a", "documents": texts}, "limit is 3"),
        ("/v2/rerank", {"query": "a" * 600_000, "documents": texts[:2]}, "limit is 1000000"),
        ("/predict", {"inputs": [["a"]] * 4}, "limit is 3"),
        ("/predict", {"inputs": "a", "parameters": {"candidate_labels": texts}}, "limit is 3"),
        ("/v1/completions", {"prompt": texts[:2], "n": 2}, "limit is 3"),
        ("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 6}, "limit is 10"),
        ("/v1/completions", {"prompt": [1] * 20_000, "n": 3, "echo": True, "logprobs": 20}, "echo would hold 1260000"),
        ("/embed", {"inputs": "a" * 1_000_000}, "1 MB"),
    ]
    with serving(runners, max_inputs=3, max_new_tokens=10, max_body_mb=1) as http:
        for path, body, said in requests:
            answer = http.post(path, json=body)
            assert answer.status_code == 413 and said in MESSAGE_OF[path](answer.json())
        assert http.post("/embed", content=iter([b" " * 600_000] * 2)).status_code == 413
        with begin(http, "/embed", {}, missing=10**9) as connection:
            assert b" 413 " in connection.recv(100)
        # A length that the request did not state gives way to the limit.
        answer = http.post("/v1/completions", json={"prompt": "a", "logit_bias": {"291": 100}})
        assert answer.json()["usage"]["completion_tokens"] == 10


def test_a_busy_server_answers_health_and_refuses_more_with_a_429(runners, held):
    with serving(runners, max_requests=2) as http, ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(http.post, "/embed", json={"inputs": "a"}) for _ in range(2)]
        wait_until(lambda: running(http) == 2)
        refused = http.post("/embed", json={"inputs": "a"})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "Overloaded")
        assert "retry-after" in refused.headers and http.get("/health").is_success
        held.set()
        assert [one.result().status_code for one in waiting] == [200, 200]
        assert http.post("/embed", json={"inputs": "a"}).is_success


def test_short_requests_share_a_call_and_keep_their_own_options_counts_and_errors(runners, held, monkeypatch):
    bodies = [{"input": "the cat " * count} for count in range(1, 6)]
    bodies += [{"input": ["a", "the cat"]}, {"input": "a b", "dimensions": 4}, {"input": "a", "model": "nobody"}]
    bodies += [{"input": "a c", "dimensions": 5}, {"input": "a " * 500, "dimensions": 5}]
    calls, embed = [], jf.Embedder.embed
    monkeypatch.setattr(
        jf.Embedder, "embed", lambda self, texts, **options: calls.append(texts) or embed(self, texts, **options)
    )
    with serving(runners) as http, ThreadPoolExecutor(len(bodies) + 1) as threads:
        threads.submit(http.post, "/embed", json={"inputs": "first"})
        wait_until(lambda: calls)
        waiting = [threads.submit(http.post, "/v1/embeddings", json=body) for body in bodies]
        wait_until(lambda: running(http) == len(bodies) + 1)
        held.set()
        answers = [one.result() for one in waiting]
    assert max(map(len, calls)) == 7
    assert [answer.status_code for answer in answers] == [200] * 7 + [404, 200, 400]
    for body, answer in zip(bodies, answers, strict=True):
        if answer.is_success:
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            expected = runners["embedder"].embed(texts, dimensions=body.get("dimensions"), normalize=True)
            assert_close([one["embedding"] for one in answer.json()["data"]], expected, 1e-5)
            tokens = sum(len(runners["embedder"].tokenizer.encode(text)) for text in texts)
            assert answer.json()["usage"]["prompt_tokens"] == tokens


def test_a_body_that_never_comes_gives_up_its_place(runners):
    with serving(runners, patience_seconds=0.05) as http, begin(http, "/embed", {}, missing=1) as connection:
        assert b" 408 " in connection.recv(100)
        assert running(http) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_call(runners, monkeypatch, stream):
    calls, generate = [], generating.generate_for_protocol

    def generate_once_cancelled(generator, *given, **named):
        calls.append(generator)
        if stream:
            named["on_piece"](Piece(0, Parts("a"), None))
        wait_until(generator._client.is_gone)
        return generate(generator, *given, **named)

    monkeypatch.setattr(generating, "generate_for_protocol", generate_once_cancelled)
    with serving(runners) as http:
        with begin(http, "/v1/completions", {"prompt": "a", "stream": stream}):
            wait_until(lambda: calls)
        wait_until(lambda: metric(http, "jaxformers_requests_total", status="499") == 1)
        assert running(http) == 0 and metric(http, "jaxformers_tokens_total") == 0


def test_a_client_that_hangs_up_on_the_last_event_has_had_its_answer(runners, monkeypatch):
    emitted, outcome_of = threading.Event(), exchange.outcome_of

    def outcome_once_gone(route, answer):
        outcome = outcome_of(route, answer)
        emitted.wait(PATIENCE)
        time.sleep(0.2)  # For the server to notice.
        return outcome

    monkeypatch.setattr(exchange, "outcome_of", outcome_once_gone)
    with serving(runners) as http:
        with http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True, "max_tokens": 2}) as answer:
            assert "data: [DONE]" in answer.iter_lines()
        emitted.set()
        wait_until(lambda: metric(http, "jaxformers_tokens_total") > 0)
        assert metric(http, "jaxformers_requests_total", status="499") == 0


@pytest.mark.slow
def test_a_reader_that_stalls_holds_nobody_up_and_loses_its_place(runners, monkeypatch):
    written, generate = threading.Event(), generating.generate_for_protocol

    def generate_more_than_a_socket_holds(generator, prompts, options, **named):
        if prompts == ["flood"]:
            for _ in range(32):
                named["on_piece"](Piece(0, Parts("a" * 2**20), None))
            written.set()
        return generate(generator, prompts, options, **named)

    monkeypatch.setattr(generating, "generate_for_protocol", generate_more_than_a_socket_holds)
    with (
        serving(runners, patience_seconds=2) as http,
        begin(http, "/v1/completions", {"prompt": "flood", "stream": True}),
    ):
        assert written.wait(PATIENCE)
        assert http.post("/v1/completions", json={"prompt": "a"}).is_success
        wait_until(lambda: metric(http, "jaxformers_requests_total", status="499") == 1)
        assert running(http) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_is_reported_and_logged_without_the_users_text(http, monkeypatch, caplog, stream):
    def fail(generator, prompts, options, on_piece, **others):
        if stream:
            on_piece(Piece(0, Parts("a"), None))
        raise RuntimeError(prompts)

    monkeypatch.setattr(generating, "generate_for_protocol", fail)
    answer = http.post("/v1/completions", json={"prompt": "a secret", "stream": stream})
    last = answer.text.strip().rpartition("data: ")[2]
    assert answer.status_code == (200 if stream else 500) and json.loads(last)["error"]["type"] == "server_error"
    assert "RuntimeError" in caplog.text and "secret" not in caplog.text


def test_a_chat_with_no_length_runs_until_the_caches_budget_is_met(checkpoint):
    generator = jf.Generator(checkpoint("llama", max_position_embeddings=4096, head_dim=256).folder, cache_mb=1)
    body = {"messages": [{"role": "user", "content": "a"}], "logit_bias": {"291": 100}}
    with serving({"generator": generator}) as http:
        answer = http.post("/v1/chat/completions", json=body).json()
        assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (7 * 16 + 1, "length")
        assert "cache" in http.post("/v1/chat/completions", json=body | {"max_tokens": 200}).json()["error"]["message"]


def test_a_salt_keeps_one_clients_prefix_from_another(http, steps):
    for salt, start in (("mine", 0), ("yours", 0), (None, 0), ("mine", 32)):
        steps.clear()
        assert http.post("/v1/completions", json={"prompt": [77] * 40, "max_tokens": 1, "cache_salt": salt}).is_success
        assert steps[0][0].start == start
    assert http.post("/v1/completions", json={"prompt": "a", "cache_salt": ""}).status_code == 400


def test_metrics_count_requests_and_tokens(runners):
    with serving(runners) as http:
        usage = http.post("/v1/completions", json={"prompt": "a cat", "seed": 0}).json()["usage"]
        http.post("/embed", json={})
        assert http.get("/nowhere").status_code == 404
        assert metric(http, "jaxformers_requests_total", route="/v1/completions", status="200") == 1
        assert metric(http, "jaxformers_requests_total", route="/embed", status="400") == 1
        assert metric(http, "jaxformers_tokens_total", model="generator", direction="read") == usage["prompt_tokens"]
        assert metric(http, "jaxformers_tokens_total", direction="written") == usage["completion_tokens"]
        assert "nowhere" not in http.get("/metrics").text
