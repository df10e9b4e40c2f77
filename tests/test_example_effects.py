"""Examples in the docs whose mistakes would raise no error do what their pages say."""

import contextlib

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.cli import main
from tests import tiny
from tests.resources import MINILM, on_hub, reference
from tests.test_examples import ROOT, examples


def run_python_blocks(page):
    namespace = {}
    for example in examples(ROOT / "docs" / page):
        if example.language == "python":
            exec(example.code, namespace)
    return namespace


@pytest.mark.hub
@pytest.mark.slow
def test_the_inspection_page_silences_head_7_and_reads_six_blocks(monkeypatch):
    torch, name = reference("torch"), on_hub("distilbert/distilgpt2")
    probe, calls = jf.inspection.probe, []
    monkeypatch.setattr(jf.inspection, "probe", lambda *given, **named: calls.append(named) or probe(*given, **named))
    page = run_python_blocks("inspection.md")
    batched, seen = probe(page["model"], [page["ids"]], **calls[0])

    theirs = reference("transformers").AutoModelForCausalLM.from_pretrained(name).eval()
    with torch.no_grad():
        theirs.transformer.h[3].attn.c_proj.weight[7 * 64 : 8 * 64] = 0
        expected = theirs(torch.tensor([page["ids"]])).logits[0].numpy()
    tiny.assert_close(page["out"].logits, expected)
    tiny.assert_close(batched.logits[0], expected)
    tiny.assert_close(page["by_block"][-1], expected)
    assert set(seen) == {"backbone.blocks.4.attention.weights", *(f"backbone.blocks.{i}.output" for i in range(6))}


@pytest.mark.sweep
@pytest.mark.hub
@pytest.mark.slow
def test_the_exported_program_gives_sentence_transformers_vectors_for_a_long_text(tmp_path):
    theirs = reference("sentence_transformers").SentenceTransformer(on_hub(MINILM), device="cpu")
    with contextlib.chdir(tmp_path):
        assert main(["convert", MINILM, "-o", "minilm.stablehlo"]) == 0
        assert main(["convert", MINILM, "-o", "minilm-program", "--format", "stablehlo-folder"]) == 0
        page = run_python_blocks("deploying.md")
    assert len(theirs.tokenizer.encode(page["texts"][1])) > 256
    tiny.assert_close(page["vectors"], theirs.encode(page["texts"]), 1e-5)


def test_a_captured_activation_is_read_by_the_name_that_it_was_asked_for(checkpoint):
    original, folder = checkpoint("gpt2")
    ids = np.array(tiny.random_rows([7]))
    expected = tiny.torch_outputs(original, ids, output_hidden_states=True)["hidden_states"][1]
    capture = ["blocks.0.output", "attention.heads"]
    seen = jax.jit(lambda model: jf.inspection.probe(model, ids, capture=capture)[1])(jf.load(folder))
    for found in (seen["blocks.0.output"], seen["backbone.blocks.0.output"], seen.get("0.output")):
        tiny.assert_close(found, expected)
    assert len(seen) == 3 and "blocks.0.output" in seen and "blocks.1.output" not in seen
    with pytest.raises(KeyError, match="matches 2 .*backbone.blocks.0.attention.heads"):
        seen["attention.heads"]
