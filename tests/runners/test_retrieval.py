"""SPLADE, ColBERT and language models that rerank, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import scipy.sparse
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.serving.catalog import runner_kind
from tests import tiny
from tests.resources import needs_pytorch, on_hub, reference
from tests.serving.servers import serving

pytestmark = [pytest.mark.slow, needs_pytorch, pytest.mark.filterwarnings("ignore::jaxformers.errors.TextsCut")]
QUERIES = ["the cat?", "a [MASK] b", "why, the cat is so very long a word"]
DOCUMENTS = ["the cat, the cat!", "?", "x y z: 1 2 3 " * 9, ""]
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}{{ word }}? {% endif %}"
)


@pytest.fixture(scope="module")
def library():
    return reference("sentence_transformers")


def copies(runner, tmp_path):
    """Ours from a saved model, and the folder of an export."""
    jf.save(runner.model, tmp_path / "saved", tokenizer=runner.tokenizer)
    jf.export(runner.model, tmp_path / "exported", tokenizer=runner.tokenizer)
    return type(runner)(tmp_path / "saved"), str(tmp_path / "exported")


def splade_folder(library, checkpoint, folder, **pooling):
    modules = reference("sentence_transformers.sparse_encoder.modules")
    stage = modules.Transformer(str(checkpoint("bert").folder), transformer_task="fill-mask", max_seq_length=30)
    library.SparseEncoder(modules=[stage, modules.SpladePooling(**pooling)], prompts={"query": "a "}).save(str(folder))
    return folder


@pytest.mark.parametrize("pooling", [{}, {"pooling_strategy": "sum", "activation_function": "log1p_relu"}])
def test_splade(library, checkpoint, pooling, tmp_path):
    folder = splade_folder(library, checkpoint, tmp_path / "splade", **pooling)
    ours, theirs = jf.Embedder(folder), library.SparseEncoder(str(folder))
    expected = theirs.encode_query(QUERIES), theirs.encode(DOCUMENTS)
    found = ours.embed(QUERIES, prompt_name="query"), ours.embed(DOCUMENTS)
    assert isinstance(found[1], scipy.sparse.csr_array) and found[1].nnz == expected[1].coalesce().values().numel()
    tiny.assert_close(found[1].toarray(), expected[1].to_dense(), 1e-4)
    tiny.assert_close(ours.similarity(*found), theirs.similarity(*expected), 1e-3 * (1 + 30 * bool(pooling)))
    saved, exported = copies(ours, tmp_path)
    np.testing.assert_array_equal(saved.embed(DOCUMENTS).toarray(), found[1].toarray())
    tiny.assert_close(library.SparseEncoder(exported).encode(DOCUMENTS).to_dense(), expected[1].to_dense(), 1e-5)
    assert ours.embed([]).shape == (0, tiny.VOCAB) and ours.embed("the").shape == (1, tiny.VOCAB)
    if not pooling:
        plain = jf.Embedder(checkpoint("bert").folder, pooling="splade")
        tiny.assert_close(plain.embed(DOCUMENTS[:2]).toarray(), expected[1].to_dense()[:2], 1e-4)


def colbert_folder(checkpoint, folder, form, **settings):
    """As Stanford's code saves one, or as PyLate does. The markers are tokens that the tokenizer would split."""
    shutil.copytree(checkpoint("bert", None).folder, folder)
    with (folder / "vocab.txt").open("a") as vocab:
        vocab.write("[unused0]\n[unused1]\n")
    weight = {"linear.weight": tiny.draw("linear", (12, tiny.WIDTH))}
    if form == "stanford":
        tensors = {f"bert.{name}": value for name, value in load_file(folder / "model.safetensors").items()}
        save_file(tensors | weight, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        files = {"config.json": config | {"architectures": ["HF_ColBERT"]}, "artifact.metadata": settings}
    else:
        (folder / "1_Dense").mkdir()
        save_file(weight, folder / "1_Dense/model.safetensors")
        kinds = {"": "sentence_transformers.models.Transformer", "1_Dense": "pylate.models.Dense.Dense"}
        markers = {"model_type": "ColBERT", "query_prefix": "[unused0]", "document_prefix": "[unused1]"}
        files = {
            "modules.json": [
                {"idx": at, "name": str(at), "path": path, "type": kinds[path]} for at, path in enumerate(kinds)
            ],
            "1_Dense/config.json": {"in_features": tiny.WIDTH, "out_features": 12, "bias": False}
            | {"activation_function": "torch.nn.modules.linear.Identity"},
            "config_sentence_transformers.json": markers | settings,
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def assert_same_colbert(ours, theirs, queries=QUERIES, documents=DOCUMENTS):
    expected = theirs.encode_query(queries), theirs.encode_document(documents)
    found = ours.embed(queries, prompt_name="query"), ours.embed(documents)
    for vectors, wanted in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
        tiny.assert_close(vectors, wanted, 1e-4)
    tiny.assert_close(ours.similarity(*found), theirs.similarity(*expected), 1e-3)


@pytest.mark.sweep(but="settings[01]")
@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("stanford", {"query_maxlen": 12, "doc_maxlen": 20}),
        (
            "pylate",
            {
                "query_length": 9,
                "document_length": 30,
                "attend_to_expansion_tokens": True,
                "skiplist_words": ["x", ","],
            },
        ),
        ("pylate", {"query_length": 9, "do_query_expansion": False, "similarity_fn_name": "meanmaxsim"}),
        ("pylate", {"query_length": 16, "query_expansion": {"strategy": "min", "length": 10, "token": "cat"}}),
    ],
)
def test_colbert(library, checkpoint, form, settings, tmp_path):
    folder = colbert_folder(checkpoint, tmp_path / "colbert", form, **settings)
    ours, theirs = jf.Embedder(folder), library.MultiVectorEncoder(str(folder))
    assert_same_colbert(ours, theirs)
    saved, exported = copies(ours, tmp_path)
    assert_same_colbert(saved, library.MultiVectorEncoder(exported))
    theirs.save(str(tmp_path / "todays"))
    assert_same_colbert(jf.Embedder(tmp_path / "todays"), theirs)
    assert jf.check_parity(folder).passed


@pytest.mark.hub
def test_real_colbert(library):
    name = on_hub("colbert-ir/colbertv2.0")
    queries = ["Where is Oslo?", "how do cats sleep"]
    documents = [
        "Oslo, Norway's capital, lies at the head of a fjord.",
        "Cats sleep 12 to 16 hours a day (mostly by day).",
    ]
    assert_same_colbert(jf.Embedder(name), library.MultiVectorEncoder(name), queries, documents)


def reranker_folder(library, checkpoint, folder, has_template):
    source = shutil.copytree(checkpoint("qwen3").folder, folder.with_name("source"))
    settings = {}
    if has_template:
        (source / "chat_template.jinja").write_text(TEMPLATE)
        settings["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True, "word": "fit"}}
    modules = reference("sentence_transformers.cross_encoder.modules")
    stage = modules.Transformer(str(source), transformer_task="text-generation", max_seq_length=44, **settings)
    score = modules.LogitScore(70, 80 if has_template else None)
    library.CrossEncoder(modules=[stage, score], prompts={"ask": "see "}, default_prompt_name="ask").save(str(folder))
    return folder


@pytest.mark.parametrize("has_template", [True, False])
def test_a_language_model_that_reranks(library, checkpoint, has_template, tmp_path):
    folder = reranker_folder(library, checkpoint, tmp_path / "reranker", has_template)
    ours, documents = jf.Reranker(folder), DOCUMENTS[:3]
    saved, exported = copies(ours, tmp_path)
    for runner, source in ((ours, str(folder)), (saved, exported)):
        expected = library.CrossEncoder(source).predict([(QUERIES[0], text) for text in documents], batch_size=1)
        ranked = runner.rerank(QUERIES[0], documents)
        tiny.assert_close([one.score for one in ranked], expected[[one.index for one in ranked]], 1e-4)
        assert [one.index for one in ranked] == np.argsort(-expected).tolist()
    assert runner_kind(str(folder)) is jf.Reranker and jf.Generator(folder).generate("the", max_new_tokens=2).token_ids
    if has_template:
        (folder / "chat_template.jinja").write_text(
            TEMPLATE.replace("in messages", "in messages if message.role == 'user'")
        )
        with pytest.raises(jf.CheckpointError, match='does not write the messages "query"'):
            jf.Reranker(folder).rerank("a", ["b"])


def test_the_server_and_the_command_give_what_the_library_does(library, checkpoint, tmp_path):
    folders = {"splade": splade_folder(library, checkpoint, tmp_path / "splade")}
    folders["colbert"] = colbert_folder(checkpoint, tmp_path / "colbert", "stanford", query_maxlen=12)
    assert {runner_kind(str(folder)) for folder in folders.values()} == {jf.Embedder}
    splade, colbert = runners = list(map(jf.Embedder, folders.values()))
    texts, weights = DOCUMENTS[:2], splade.embed(DOCUMENTS[:2]).toarray()
    with serving(dict(zip(folders, runners, strict=True))) as http:
        for entries, row in zip(http.post("/embed_sparse", json={"inputs": texts}).json(), weights, strict=True):
            assert [entry["index"] for entry in entries] == np.flatnonzero(row).tolist()
            tiny.assert_close([entry["value"] for entry in entries], row[row > 0], 1e-6)
        assert http.get("/info").json()["model_type"] == {"embedding": {"pooling": "splade"}}
        for route, model, other in (("/embed", "splade", "/embed_sparse"), ("/embed_sparse", "colbert", "SPLADE")):
            refused = http.post(route, json={"inputs": texts, "model": model})
            assert refused.status_code == 424 and other in refused.json()["error"]
        assert "/embed_all" in http.post("/v1/embeddings", json={"input": texts, "model": "colbert"}).text
        vectors = http.post("/embed_all", json={"inputs": texts, "model": "colbert"}).json()
        tiny.assert_close(vectors[0], colbert.embed(texts[0]), 1e-5)
        scores = http.post(
            "/similarity", json={"inputs": {"source_sentence": "cat", "sentences": texts}, "model": "colbert"}
        )
        tiny.assert_close(
            [scores.json()], colbert.similarity(colbert.embed("cat", prompt_name="query"), colbert.embed(texts))
        )

    (tmp_path / "texts.txt").write_text("\n".join(texts))
    for name, folder in folders.items():
        main(["embed", str(tmp_path / "texts.txt"), "--model", str(folder), "-o", str(tmp_path / f"{name}.jsonl")])
    lines = [(tmp_path / f"{name}.jsonl").read_text().splitlines()[0] for name in folders]
    sparse, by_token = (json.loads(line)["embedding"] for line in lines)
    tiny.assert_close(sparse["values"], weights[0][sparse["indices"]], 1e-6)
    tiny.assert_close(by_token, vectors[0], 1e-5)
