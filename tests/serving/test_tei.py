"""huggingface_hub's client, and the routes of Text Embeddings Inference, Cohere and Jina, give what the runners do."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub.errors import BadRequestError

import jaxformers as jf
from tests.resources import reference
from tests.serving.servers import serving
from tests.tiny import WINDOW, assert_close, torch_outputs

TEXTS = ["the cat sat.", "", "a dog, 12 cats!"]
LONG = "a " * WINDOW


def ranked(result):
    ordered = sorted(result.scores.items(), key=lambda item: -item[1])
    return [{"label": label, "score": pytest.approx(score, abs=1e-6)} for label, score in ordered]


def test_feature_extraction(hub_client, runners):
    embed = runners["embedder"].embed
    assert_close(hub_client.feature_extraction(TEXTS), embed(TEXTS, normalize=True), 1e-6)
    assert_close(hub_client.feature_extraction(TEXTS[0], normalize=False), embed(TEXTS[:1]), 1e-6)
    assert_close(hub_client.feature_extraction(TEXTS, dimensions=8), embed(TEXTS, dimensions=8, normalize=True), 1e-6)
    with pytest.raises(BadRequestError, match="names no prompts"):
        hub_client.feature_extraction(TEXTS, prompt_name="query")
    with pytest.raises(BadRequestError, match="truncation_direction"):
        hub_client.feature_extraction(TEXTS, truncate=True, truncation_direction="left")


def test_sentence_similarity(hub_client, runners):
    vectors = runners["embedder"].embed(["a cat", *TEXTS], normalize=True)
    assert_close(hub_client.sentence_similarity("a cat", TEXTS), vectors[1:] @ vectors[0], 1e-5)


def test_text_classification(hub_client, runners):
    expected = ranked(runners["classifier"].classify(TEXTS[0]))
    assert list(map(dict, hub_client.text_classification(TEXTS[0]))) == expected
    assert list(map(dict, hub_client.text_classification(TEXTS[0], top_k=2))) == expected[:2]


def test_zero_shot_classification(hub_client, http, folders):
    model = jf.load(folders["classifier"], config={"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}})
    classifier = jf.Classifier(model, tokenizer=folders["classifier"])
    with serving({"nli": classifier}) as other:
        answer = hub_client.zero_shot_classification("a cat", ["cat", "dog"], model=other.url)
        assert other.post("/", json={"inputs": "a cat"}).json() == ranked(classifier.classify("a cat"))
    assert list(map(dict, answer)) == ranked(classifier.classify("a cat", candidate_labels=["cat", "dog"]))


def test_chat_completion(hub_client, runners):
    messages = [{"role": "user", "content": "the cat"}]
    expected = runners["generator"].generate(messages, max_new_tokens=6).text
    assert hub_client.chat_completion(messages, temperature=0, max_tokens=6).choices[0].message.content == expected
    chunks = hub_client.chat_completion(messages, temperature=0, max_tokens=6, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


def test_info_and_health(hub_client):
    info = hub_client.get_endpoint_info()
    assert (info["model_id"], info["model_dtype"], info["max_input_length"]) == ("embedder", "float32", WINDOW)
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert hub_client.health_check()


@pytest.mark.parametrize("path", ["/predict", "/"])
def test_two_texts_are_one_pair_and_a_batch_may_mix(http, runners, path):
    classify = runners["classifier"].classify
    pair, single = ranked(classify("a", "b")), ranked(classify("c"))
    assert http.post(path, json={"inputs": ["a", "b"], "model": "classifier"}).json() == pair
    assert http.post(path, json={"inputs": [["c"], ["a", "b"], ["c"]]}).json() == [single, pair, single]
    assert http.post(path, json={"inputs": ["a", "b", "c"], "model": "classifier"}).status_code == 400


@pytest.mark.parametrize("path", ["/rerank", "/"])
def test_rerank(http, runners, path):
    answer = http.post(path, json={"query": "a cat?", "texts": TEXTS, "return_text": True, "raw_scores": False})
    expected = runners["reranker"].rerank("a cat?", TEXTS)
    assert answer.json() == [{"index": one.index, "score": one.score, "text": TEXTS[one.index]} for one in expected]


@pytest.mark.parametrize(
    ("path", "documents"), [("/v1/rerank", [{"text": text, "id": 1} for text in TEXTS]), ("/v2/rerank", TEXTS)]
)
def test_coheres_and_jinas_rerank(http, runners, path, documents):
    answer = http.post(path, json={"model": "reranker", "query": "a cat?", "documents": documents, "top_n": 2}).json()
    expected = runners["reranker"].rerank("a cat?", TEXTS, top_k=2)
    assert [(one["index"], one["relevance_score"]) for one in answer["results"]] == [
        (one.index, one.score) for one in expected
    ]
    returned = [documents[one.index] if path == "/v1/rerank" else None for one in expected]
    assert [one.get("document") for one in answer["results"]] == returned
    assert answer["usage"]["total_tokens"] == sum(len(runners["reranker"].tokenizer.encode("a cat?", t)) for t in TEXTS)


def test_max_tokens_per_doc(http, runners):
    answer = http.post("/v2/rerank", json={"query": "a", "documents": ["the cat sat." * 99], "max_tokens_per_doc": 2})
    assert answer.json()["results"][0]["relevance_score"] == runners["reranker"].rerank("a", ["the cat"])[0].score


@pytest.mark.filterwarnings("ignore:1 text was cut")
def test_a_long_text_is_refused_unless_truncate_is_true(http, runners):
    expected = runners["embedder"].embed([LONG], normalize=True)
    assert_close(http.post("/embed", json={"inputs": LONG, "truncate": True}).json(), expected, 1e-6)
    bodies = {"/embed": {"inputs": LONG}, "/predict": {"inputs": LONG}, "/rerank": {"query": "a", "texts": [LONG]}}
    for path, body in bodies.items():
        answer = http.post(path, json=body)
        assert answer.status_code == 422
        assert answer.json()["error_type"] == "Validation" and str(WINDOW) in answer.json()["error"]


def test_scores_run_from_0_to_1_unless_raw_whatever_the_checkpoints_activation(checkpoint):
    settings = {"activation_fn": "torch.nn.modules.linear.Identity"}
    original, folder = checkpoint("bert", "sequence-classification", num_labels=1, sentence_transformers=settings)
    reranker = jf.Reranker(folder)
    batch = reranker.tokenizer("a cat?", TEXTS[0])
    logit = torch_outputs(original, batch["input_ids"], token_type_ids=batch["token_type_ids"])["logits"][0, 0]
    with serving({"reranker": reranker}) as http:
        asked = {"query": "a cat?", "texts": TEXTS[:1]}
        scores = [http.post("/rerank", json=asked).json()[0]["score"]]
        for path in ("/v1/rerank", "/v2/rerank"):
            answer = http.post(path, json={"query": "a cat?", "documents": TEXTS[:1]}).json()
            scores.append(answer["results"][0]["relevance_score"])
        assert_close(scores, [1 / (1 + np.exp(-logit))] * 3, 1e-5)
        assert_close(http.post("/rerank", json=asked | {"raw_scores": True}).json()[0]["score"], logit, 1e-5)


def test_a_bad_text_among_other_callers_good_ones_fails_alone(http, runners):
    inputs = [*TEXTS, [10**6], LONG] * 4
    with ThreadPoolExecutor(len(inputs)) as threads:
        answers = list(threads.map(lambda one: http.post("/embed", json={"inputs": one}), inputs))
    assert [answer.status_code for answer in answers] == [200, 200, 200, 400, 422] * 4
    vectors = np.concatenate([answer.json() for answer in answers if answer.is_success])
    assert_close(vectors, runners["embedder"].embed(TEXTS * 4, normalize=True), 1e-5)


def test_tokenize_and_decode(http, folders):
    text, theirs = "the caf\xe9, a cat", reference("transformers").AutoTokenizer.from_pretrained(folders["embedder"])
    expected = theirs(text, return_offsets_mapping=True)
    ((first, *words, last),) = http.post("/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in (first, *words, last)] == expected["input_ids"]
    assert first == {"id": theirs.cls_token_id, "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert [token["text"] for token in words] == [text[start:stop] for start, stop in expected["offset_mapping"][1:-1]]
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in words)
    assert http.post("/tokenize", json={"inputs": [text], "add_special_tokens": False}).json() == [words]
    for skips in (None, False):
        answer = http.post("/decode", json={"ids": expected["input_ids"], "skip_special_tokens": skips})
        assert answer.json() == [theirs.decode(expected["input_ids"], skip_special_tokens=skips is None)]
    assert http.post("/decode", json={"ids": [10**6]}).status_code == 400
    assert http.post("/tokenize", json={"inputs": "a" * 250_001}).status_code == 413


def test_embed_all(http, checkpoint, runners):
    for text, states in zip(TEXTS, http.post("/embed_all", json={"inputs": TEXTS}).json(), strict=True):
        ids = np.array([runners["embedder"].tokenizer.encode(text)])
        assert_close(states, torch_outputs(checkpoint("bert", None)[0], ids)["last_hidden_state"][0])
    assert http.post("/embed_all", json={"inputs": LONG}).status_code == 422


def test_the_rest_of_what_litellm_sends(http):
    asked = {"query": "a cat?", "texts": TEXTS, "raw_scores": False, "truncation_direction": "Right"}
    assert http.post("/rerank", json=asked | {"top_n": 2}).json() == http.post("/rerank", json=asked).json()[:2]
    assert (
        http.post("/embeddings", json={"input": "a"}).json() == http.post("/v1/embeddings", json={"input": "a"}).json()
    )


def test_similarity_is_by_the_models_own_measure(runners):
    embedder = copy.copy(runners["embedder"])
    embedder._recipe = dataclasses.replace(embedder._recipe, similarity="euclidean")
    source, *others = embedder.embed(["a cat", *TEXTS])
    with serving({"embedder": embedder}) as http:
        answer = http.post("/similarity", json={"inputs": {"source_sentence": "a cat", "sentences": TEXTS}})
    assert_close(answer.json(), [-np.linalg.norm(source - other) for other in others], 1e-5)
