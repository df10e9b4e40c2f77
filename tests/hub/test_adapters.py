"""An adapter and its base on a mock Hub."""

from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaxformers")

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = [[2, 5, 3]]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_adapter_finds_its_base_and_tokenizer_at_their_revision_and_then_offline(hub, tmp_path):
    vocabulary = {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n"}
    commit = hub.publish("owner/base", files_of(FIXTURES / "trained-v1/base") | vocabulary)
    hub.publish("owner/base", {"config.json": {"model_type": "another"}})
    base = jf.load("owner/base", revision=commit)
    model = jf.training.load_lora(base, FIXTURES / "adapted-v2/adapter.safetensors")
    jf.training.save_lora(model, tmp_path / "adapter", format="peft")
    hub.publish("owner/adapter", files_of(tmp_path / "adapter"))

    for _ in range(2):
        for loaded in (jf.load("owner/adapter"), jf.training.load_lora(base, "owner/adapter")):
            np.testing.assert_allclose(loaded(IDS).logits, model(IDS).logits, atol=1e-5)
        assert jf.Classifier("owner/adapter").tokenizer.encode("cat") == IDS[0]
        hub.go_offline()
