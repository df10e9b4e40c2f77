import openai
import pytest
from huggingface_hub import InferenceClient

import jaxformers as jf
from tests.serving.servers import KEY, PATIENCE, serving


@pytest.fixture(scope="session")
def folders(checkpoint, tmp_path_factory):
    embedder = jf.Embedder(checkpoint("bert", None).folder, pooling="mean")
    saved = tmp_path_factory.mktemp("serving") / "embedder"
    jf.save(embedder.model, saved, tokenizer=embedder.tokenizer)
    return {
        "embedder": saved,
        "generator": checkpoint("llama").folder,
        "reranker": checkpoint("bert", "sequence-classification", num_labels=1).folder,
        "classifier": checkpoint("bert", "sequence-classification", num_labels=3).folder,
    }


@pytest.fixture(scope="session")
def runners(folders):
    return {name: getattr(jf, name.title())(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def http(runners):
    with serving(runners) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def hub_client(http, monkeypatch):
    # Otherwise the client asks the Hub what to put in its user agent.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with InferenceClient(base_url=http.url, api_key=KEY, provider="hf-inference", timeout=PATIENCE) as client:
        yield client
