"""`jf.check_parity` passes what is right, and names the layer of what is not."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.checkpoints.agreement import Tally, is_within
from tests import tiny
from tests.resources import BERT, GPT2, MINILM, needs_pytorch, on_hub, reference

LAYERS = ["embeddings", "layer 0", "layer 1"]


def names(report):
    return [difference.name for difference in report.differences]


@pytest.mark.sweep(but="^(bert|llama|t5)$")
@pytest.mark.parametrize("model_type", tiny.FAMILIES)
@needs_pytorch
def test_every_architecture_passes(checkpoint, model_type):
    report = jf.check_parity(checkpoint(model_type).folder)
    assert report.passed and report and report.first_failure is None, report
    layers = [f"encoder {name}" for name in LAYERS if model_type in tiny.ENCODER_DECODERS] + LAYERS
    assert names(report)[: len(layers)] == layers and names(report)[-1] == tiny.output_of(tiny.main_head(model_type))


@pytest.mark.parametrize(
    ("model_type", "head", "outputs"),
    [
        ("bert", "sequence-classification", ["pooler_output", "logits"]),
        ("bert", "question-answering", ["start_logits", "end_logits"]),
        ("gpt2", "sequence-classification", ["logits"]),
    ],
)
@needs_pytorch
def test_heads_on_given_texts(checkpoint, model_type, head, outputs):
    report = jf.check_parity(checkpoint(model_type, head).folder, ["the cat", "", "far too long " * 30])
    assert report.passed, report
    assert names(report) == [*LAYERS, *outputs]


@pytest.mark.parametrize(
    ("model_type", "head", "tensor", "blamed"),
    [
        ("bert", None, "encoder.layer.1.attention.self.key.weight", "layer 1"),
        ("bert", None, "pooler.dense.weight", "pooler_output"),
        ("bert", "lm", "cls.predictions.transform.dense.weight", "logits"),
        ("gpt2", "lm", "transformer.h.0.attn.c_proj.weight", "layer 0"),
    ],
)
@needs_pytorch
def test_a_transposed_weight_is_traced_to_its_layer(checkpoint, tmp_path, model_type, head, tensor, blamed):
    folder = checkpoint(model_type, head).folder
    file = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    state = load_file(folder / file.name)
    save_file(state | {tensor: state[tensor].T.copy()}, file)
    report = jf.check_parity(file.parent, reference=folder)
    assert not report and report.first_failure == blamed
    assert f"Failed: {blamed} is the first" in str(report)


@needs_pytorch
def test_the_built_in_texts_try_the_second_segment(checkpoint):
    folder = checkpoint("bert", None).folder
    model = jf.load(folder)
    table = model.backbone.segments.weight
    table.set_value(table.get_value().at[1].set(0))
    assert jf.check_parity(model, reference=folder).first_failure == "embeddings"


@needs_pytorch
def test_rounding_is_held_to_its_own_tolerance(checkpoint):
    folder = checkpoint("gpt2").folder
    report = jf.check_parity(folder, dtype="bfloat16")
    assert report.passed and report.differences[-1].max_error > 1e-3
    assert jf.check_parity(folder, dtype="bfloat16", tolerance=1e-4).first_failure == "embeddings"


def test_the_figures_by_hand():
    def difference(actual, expected):
        tally = Tally()
        tally.add({"x": np.array(actual)}, {"x": np.array(expected)})
        return tally.differences()[0]

    found = difference([[3.0, 4.0], [0.0, 2.0]], [[3.0, 0.0], [0.0, 2.0]])
    assert (found.max_error, found.relative_error, found.cosine) == pytest.approx((4, 2 / 3, 0.8))
    assert is_within(difference([3000.002, 1], [3000, 1]), "float32", 1e-3)
    for wrong in ([3000, 1.002], [3000.04, 1], [3000, np.nan]):
        assert not is_within(difference(wrong, [3000, 1]), "float32", 1e-3)


@needs_pytorch
def test_what_cannot_be_compared_is_refused(checkpoint, tmp_path):
    folder = checkpoint("bert").folder
    jf.save(jf.load(folder), tmp_path)
    for source, options, message in (
        (tmp_path, {}, "PyTorch cannot read .* reference="),
        (jf.load(folder), {}, "reference="),
        (folder, {"reference": checkpoint("gpt2").folder}, "'bert', 2, 300.*'gpt2', 2, 300"),
        (folder, {"reference": checkpoint("bert", None).folder}, "lacks cls.predictions"),
        (folder, {"texts": []}, "at least one text"),
        (folder, {"tolerance": -1}, "tolerance=-1"),
    ):
        with pytest.raises(ValueError, match=message):
            jf.check_parity(source, **options)


def test_without_a_tokenizer_it_runs_on_ids(tmp_path):
    tiny.build("ctrl").save_pretrained(tmp_path)
    assert jf.check_parity(tmp_path).passed
    with pytest.raises(ValueError, match="tokenizer="):
        jf.check_parity(tmp_path, ["the cat"])


@pytest.mark.sweep(but="MiniLM")
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "other_gelu", "outputs"),
    [
        (BERT, {"hidden_act": "gelu_new"}, ["pooler_output", "logits"]),
        (GPT2, {"activation_function": "gelu"}, ["layer 11", "logits"]),
        (MINILM, {"hidden_act": "gelu_new"}, ["pooler_output", "embedding"]),
    ],
)
def test_real_checkpoints(name, other_gelu, outputs):
    reference("sentence_transformers")
    report = jf.check_parity(on_hub(name))
    assert report.passed, report
    assert names(report)[-2:] == outputs
    assert jf.check_parity(jf.load(name, config=other_gelu), reference=name).first_failure == "layer 0"
    model = jf.load(name)
    weight = model.backbone.blocks[4].attention.out.weight
    weight.set_value(weight.get_value().T)
    assert jf.check_parity(model, reference=name).first_failure == "layer 4"


@needs_pytorch
def test_it_does_not_pass_with_the_embedding_left_out(checkpoint):
    folder = checkpoint("bert", None).folder
    with pytest.raises(jf.InputError, match="no sentence-transformers recipe to compare the embedding"):
        jf.check_parity(jf.Embedder(folder, pooling="mean").model, reference=folder)
