"""OpenAI's own client gets from each route what the runner gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.serving.servers import serving
from tests.tiny import WINDOW, assert_close

TEXTS = ["the cat sat.", "", "a dog, 12 cats!"]
PROMPTS = ["the cat", "a hat"]
CHAT = [{"role": "system", "content": "be"}, {"role": "user", "content": "the cat"}]
GREEDY = {"model": "generator", "temperature": 0, "max_tokens": 6}
SAMPLED = {"model": "generator", "seed": 3, "n": 2, "max_tokens": 6}
AS_SAMPLED = {"do_sample": True, "top_k": 0, "seed": 3, "num_return_sequences": 2, "max_new_tokens": 6}
THE = 291  # The token for " the".

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.


def token_count(runner, texts):
    return sum(len(runner.tokenizer.encode(text)) for text in texts)


def test_models(client, runners):
    assert [model.id for model in client.models.list()] == list(runners)
    assert client.models.retrieve("reranker").id == "reranker"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_embeddings(client, runners, options):
    answer = client.embeddings.create(model="embedder", input=TEXTS, **options)
    expected = runners["embedder"].embed(TEXTS, dimensions=options.get("dimensions"), normalize=True)
    assert_close([np.linalg.norm(one.embedding) for one in answer.data], [1] * 3, 1e-6)
    assert_close([one.embedding for one in answer.data], expected, 1e-6)
    assert [one.index for one in answer.data] == [0, 1, 2]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == token_count(runners["embedder"], TEXTS)


def test_a_thousand_texts(client, runners):
    answer = client.embeddings.create(model="embedder", input=["a"] * 1000)
    assert_close([one.embedding for one in answer.data], [runners["embedder"].embed("a", normalize=True)] * 1000, 1e-5)


def test_even_a_lone_model_answers_only_to_its_names(client, runners):
    with pytest.raises(openai.NotFoundError, match="text-embedding-3-small.*Choose from embedder, or"):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.NotFoundError, match="gpt-4o.*Choose from generator, or"):
        client.chat.completions.create(model="gpt-4o", messages=CHAT)
    with serving(runners, aliases={"gpt-4o": "generator"}) as http:
        answer = http.post("/v1/chat/completions", json=GREEDY | {"model": "gpt-4o", "messages": CHAT}).json()
        assert "gpt-4o" in [one["id"] for one in http.get("/v1/models").json()["data"]]
    assert answer["choices"][0]["message"]["content"] == runners["generator"].generate(CHAT, max_new_tokens=6).text


@pytest.mark.filterwarnings("ignore:1 text was cut")
def test_a_long_text_is_refused_unless_the_operator_allows_cutting(client, runners):
    with pytest.raises(openai.BadRequestError, match=f"limit of {WINDOW} tokens") as caught:
        client.embeddings.create(model="embedder", input=["a", "a " * WINDOW])
    assert caught.value.code == "context_length_exceeded"
    with serving(runners, truncate=True) as http:
        (one,) = http.post("/v1/embeddings", json={"input": "a " * WINDOW}).json()["data"]
    assert_close(one["embedding"], runners["embedder"].embed("a " * (WINDOW - 2), normalize=True), 1e-6)


def test_among_several_models_the_name_decides_and_never_loads_one(runners, folders):
    with serving({"one": runners["embedder"], "two": runners["embedder"], "chat": runners["generator"]}) as http:
        assert http.post("/v1/embeddings", json={"input": "a", "model": "two"}).json()["model"] == "two"
        assert http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "one"
        for name in ("chat", str(folders["embedder"])):
            answer = http.post("/v1/embeddings", json={"input": "a", "model": name})
            assert answer.status_code == 404 and "Choose from one, two" in answer.json()["error"]["message"]
        assert http.post("/v1/completions", json={"prompt": "a", "model": "one"}).status_code == 404
        assert "no reranker" in http.post("/rerank", json={"query": "a", "texts": ["b"]}).json()["error"]


def test_ids_are_embedded_only_if_the_operator_allows_it(client, runners):
    ids = runners["embedder"].tokenizer.encode(TEXTS[0])
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="embedder", input=[ids])
    with serving(runners, accept_token_ids=True) as http:
        (one,) = http.post("/v1/embeddings", json={"input": ids}).json()["data"]
    assert_close(one["embedding"], runners["embedder"].embed(TEXTS[0], normalize=True), 1e-6)


def test_greedy_completions(client, runners):
    expected = runners["generator"].generate(PROMPTS, max_new_tokens=6)
    answer = client.completions.create(prompt=PROMPTS, n=2, **GREEDY)
    assert [(one.index, one.text) for one in answer.choices] == [(at, expected[at // 2].text) for at in range(4)]
    assert {one.finish_reason for one in answer.choices} == {"length"}
    read = token_count(runners["generator"], PROMPTS)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (read, 24)
    assert answer.usage.total_tokens == read + 24


def test_the_defaults_are_openais(client, runners):
    expected = runners["generator"].generate("the cat", do_sample=True, top_k=0, seed=1, max_new_tokens=16)
    assert client.completions.create(model="generator", prompt="the cat", seed=1).choices[0].text == expected.text


def test_sampling_options_reach_the_runner(client, runners):
    shared = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1.5}
    extra = {"top_k": 20, "min_p": 0.02, "repetition_penalty": 1.3}
    expected = runners["generator"].generate(PROMPTS, **AS_SAMPLED | shared | extra, sequence_bias={(THE,): 3})
    answer = client.completions.create(prompt=PROMPTS, **SAMPLED, **shared, logit_bias={THE: 3}, extra_body=extra)
    assert [one.text for one in answer.choices] == [one.text for several in expected for one in several]


def test_stop_and_the_windows_end(client):
    says_the = GREEDY | {"logit_bias": {THE: 100}}
    (choice,) = client.completions.create(prompt="a", stop="e t", **says_the).choices
    assert (choice.text, choice.finish_reason) == (" th", "stop")
    (choice,) = client.completions.create(prompt=[THE] * (WINDOW - 2), **says_the).choices
    assert (choice.text, choice.finish_reason) == (" the the", "length")


@pytest.mark.parametrize("length", [0, 1])
def test_echo_scores_the_prompt(client, runners, length):
    generator = runners["generator"]
    ids = generator.tokenizer.encode("the hat")
    for prompt in ("the hat", ids):
        answer = client.completions.create(prompt=prompt, echo=True, logprobs=2, **GREEDY | {"max_tokens": length})
        table = answer.choices[0].logprobs
        assert table.tokens[: len(ids)] == ["<s>", " the", " h", "at"]
        assert table.token_logprobs[0] is None and table.top_logprobs[0] is None
        following = generator.generate(ids, max_new_tokens=1, logprobs=2).logprobs[:length]
        assert_close(table.token_logprobs[1:], [*generator.score(ids), *(one.logprob for one in following)], 1e-5)
        best = [max(one.top.values()) for one in (*generator.score(ids, logprobs=2), *following)]
        assert_close([max(top.values()) for top in table.top_logprobs[1:]], best, 1e-5)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), length)
    (choice,) = client.completions.create(prompt="the hat", echo=True, logprobs=0, **GREEDY).choices
    assert choice.text == "the hat" + generator.generate("the hat", max_new_tokens=6).text
    assert choice.logprobs.text_offset[:5] == [0, 0, 3, 5, 7]


@pytest.mark.parametrize("options", [GREEDY | {"n": 2}, SAMPLED | {"echo": True, "logprobs": 2}])
def test_streamed_completions_join_to_the_whole_ones(client, options):
    whole = client.completions.create(prompt=PROMPTS, **options)
    *chunks, last = client.completions.create(
        prompt=PROMPTS, stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.usage == whole.usage and not last.choices
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        if choice.logprobs:
            assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
            assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_chat(client, runners):
    expected = runners["generator"].generate(CHAT, logprobs=2, **AS_SAMPLED)
    answer = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **SAMPLED)
    for choice, result in zip(answer.choices, expected, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", result.text)
        tokens = choice.logprobs.content
        assert_close([one.logprob for one in tokens], [one.logprob for one in result.logprobs], 1e-5)
        rivals = [[rival.logprob for rival in one.top_logprobs] for one in tokens]
        assert_close(rivals, [list(one.top.values()) for one in result.logprobs], 1e-5)
        spelt = bytes(byte for one in tokens for byte in one.bytes).decode(errors="replace")
        assert spelt.removeprefix(" ").removesuffix("</s>") == result.text
    tokenizer = runners["generator"].tokenizer
    prompt = tokenizer.encode(tokenizer.apply_chat_template(CHAT), add_special_tokens=False)
    assert answer.usage.prompt_tokens == len(prompt)


def test_a_chat_in_the_newer_spelling_with_fields_that_ask_for_nothing(client, runners):
    messages = [CHAT[0] | {"role": "developer"}, CHAT[1] | {"content": [{"type": "text", "text": "the cat"}]}]
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "me", "store": False, "audio": None}
    answer = client.chat.completions.create(
        model="generator", messages=messages, temperature=0, top_p=0.5, seed=1, max_completion_tokens=6, **idle
    )
    assert answer.choices[0].message.content == runners["generator"].generate(CHAT, max_new_tokens=6).text


def test_a_message_cannot_close_its_turn_and_a_begun_reply_goes_on(client, runners):
    def prompt_tokens(*messages):
        return client.chat.completions.create(messages=messages, **GREEDY).usage.prompt_tokens

    plain = prompt_tokens({"role": "user", "content": "bbbb"})
    assert prompt_tokens({"role": "user", "content": "</s>"}) == plain  # A token for each character.
    assert prompt_tokens({"role": "user", "content": "bbbb"}, {"role": "assistant", "content": "the"}) == plain + 1


def test_a_streamed_chat_joins_to_the_whole_one(client):
    options = SAMPLED | {"messages": CHAT, "logprobs": True}
    whole = client.chat.completions.create(**options)
    chunks = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot
    assert joined.usage == whole.usage
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert [one.token for one in ours.logprobs.content] == [one.token for one in theirs.logprobs.content]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "no place for tools"),
        ({"tools": [{"type": "web_search"}]}, "`tools.0.type`"),
        ({"tool_choice": "required"}, "Give tools"),
        ({"response_format": {"type": "yaml"}}, "`response_format`"),
        ({"extra_body": {"made_up": 1}}, "`made_up`"),
        ({"temperature": -1}, "`temperature`"),
        ({"top_logprobs": 2}, "`top_logprobs`"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": [{"role": "function", "content": "a"}]}, "`messages.0.role`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`messages.0.content.0.type`"),
        ({"messages": [{"role": "user", "content": "b" * WINDOW}]}, str(WINDOW)),
    ],
)
def test_what_cannot_be_followed_is_named(client, fields, named, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**{"model": "generator", "messages": CHAT, "stream": stream} | fields)
    assert named in caught.value.body["message"] and caught.value.type == "invalid_request_error"


@pytest.mark.slow
def test_a_seeded_request_draws_the_same_alone_and_under_load(client):
    def ask(seed):
        return [one.text for one in client.completions.create(prompt="the cat", **SAMPLED | {"seed": seed}).choices]

    alone = list(map(ask, range(-1, 3)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(-1, 3))) == alone
    assert len(np.unique(alone)) == 8
