"""The options that a search user reaches for."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.spatial.distance

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.runners.similarity import similarities
from tests import tiny

TEXTS = ["the cat a b c d e f", "a"]


def test_a_checkpoint_with_no_recipe_is_pooled_cut_and_normalized_as_asked(checkpoint, tmp_path, capsys):
    original, folder = checkpoint("bert")
    with pytest.raises(jf.InputError, match="pooling="):
        jf.Embedder(folder)
    embedder = jf.Embedder(folder, pooling="mean", max_length=5)
    rows = [embedder.tokenizer.encode(text) for text in ("the cat a", "a")]
    expected = np.stack(
        [tiny.torch_outputs(original.base_model, [row])["last_hidden_state"][0].mean(0) for row in rows]
    )
    with pytest.warns(UserWarning, match="1 text was cut.* 5 tokens"):
        tiny.assert_close(embedder.embed(TEXTS), expected, 1e-4)
    assert embedder.dimensions == tiny.WIDTH
    tiny.assert_close(embedder.similarity(expected[0], expected), [tiny.cosines(expected[0], expected)], 1e-6)

    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = ["--model", str(folder), "--pooling", "mean", "--max-length", "5", "--normalize"]
    assert main(["embed", str(tmp_path / "texts.txt"), *flags]) == 0
    written = [json.loads(line)["embedding"] for line in capsys.readouterr().out.splitlines()]
    tiny.assert_close(written, expected / np.linalg.norm(expected, axis=1, keepdims=True), 1e-4)


def test_a_recipes_normalizing_can_be_left_out():
    folder = Path(__file__).parents[1] / "fixtures" / "saved-v1"
    recorded = json.loads((folder / "pytorch.json").read_text())
    with pytest.warns(UserWarning, match="cut"):
        vector = jf.Embedder(folder / "float32").embed(recorded["text"], normalize=False)
    assert abs(np.linalg.norm(vector) - 1) > 0.05
    tiny.assert_close(vector / np.linalg.norm(vector), recorded["float32"], 1e-4)
    with pytest.raises(jf.InputError, match="has its own"):
        jf.Embedder(folder / "float32", pooling="max")


@pytest.mark.parametrize(("measure", "metric"), [("euclidean", "euclidean"), ("manhattan", "cityblock")])
def test_distances_are_negative(measure, metric):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 5))
    tiny.assert_close(similarities(a, b[:2], measure), -scipy.spatial.distance.cdist(a, b[:2], metric), 1e-5)
    with pytest.raises(jf.InputError, match="vectors from embed"):
        similarities(["a cat"], b, measure)


def test_a_generators_max_length_is_its_window(checkpoint):
    generator = jf.Generator(checkpoint("gpt2").folder, max_length=8)
    result = generator.generate([5] * 6, eos_token_id=None)
    assert (len(result.token_ids), result.finish_reason) == (2, "length")
    assert generator.model.config.max_length == tiny.WINDOW
    with pytest.raises(jf.InputError, match="9 tokens.*limit is 8"):
        generator.generate([5] * 9)
    with pytest.raises(jf.InputError, match=f"max_length=49.*to {tiny.WINDOW}"):
        jf.Generator(generator.model, max_length=49)
    with pytest.raises(jf.CheckpointError, match="revision='main' is for Hub names"):
        jf.Generator(checkpoint("gpt2").folder, revision="main")


def test_top_k_and_the_bar_of_a_terminal(checkpoint, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    reranker = jf.Reranker(checkpoint("bert", "sequence-classification", num_labels=1).folder)
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("jaxformers.progress._QUIET_SECONDS", 1e-6)
    documents = ["a", "b", "the cat"]
    assert reranker.rerank("cat", documents, top_k=2) == reranker.rerank("cat", documents)[:2]
    assert "/3 " in sys.stderr.getvalue()
