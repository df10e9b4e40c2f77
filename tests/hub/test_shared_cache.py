"""One cache, shared with transformers and sentence-transformers themselves."""

import pytest

import jaxformers as jf
from tests import tiny
from tests.resources import reference

NAME = "owner/model"
TEXT = "the cat sat"


@pytest.fixture
def published(hub, checkpoint, tmp_path, monkeypatch):
    """The files of a sentence-transformers model, which the mock Hub has."""
    upstream = reference("sentence_transformers")
    monkeypatch.setattr(reference("transformers").utils.hub, "_hf_api", None, raising=False)  # It holds the address.
    folder = tmp_path / "model"
    upstream.SentenceTransformer(str(checkpoint("bert", None).folder)).save(str(folder), create_model_card=False)
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.publish(NAME, files)
    return files


def test_both_libraries_load_offline_after_the_hub_has_moved_on(hub, published):
    transformers = reference("transformers")
    transformers.AutoModel.from_pretrained(NAME)
    hub.publish(NAME, published | {"README.md": b"Newer."})
    ids = [jf.load_tokenizer(NAME).encode(TEXT)]
    hub.go_offline()
    expected = tiny.torch_outputs(transformers.AutoModel.from_pretrained(NAME), ids)
    tiny.assert_close(jf.load(NAME)(ids).last_hidden_state, expected["last_hidden_state"])


def test_a_cache_that_sentence_transformers_filled_loads_offline(hub, published):
    expected = reference("sentence_transformers").SentenceTransformer(NAME).encode([TEXT])
    hub.go_offline()
    tiny.assert_close(jf.Embedder(NAME).embed([TEXT]), expected)
