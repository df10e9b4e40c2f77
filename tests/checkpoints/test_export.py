"""Every format out, read by the library that it is meant for."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.checkpoints.writing import stablehlo, to_pytorch
from tests import tiny
from tests.checkpoints.formats import state_of, turbo_arrays
from tests.models.test_heads import EVERY_HEAD
from tests.resources import reference

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = np.array(tiny.random_rows([7, 7]))
HEADS = [(name, None) for name in tiny.FAMILIES] + EVERY_HEAD


def read_back(folder, kind):
    model, loading = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    if kind.__name__ == "MarianModel":  # It computes its sinusoids, as we do, but reports that they were not stored.
        loading["missing_keys"] -= {"encoder.embed_positions.weight", "decoder.embed_positions.weight"}
    assert not any(loading.values()), loading
    assert model.config.architectures == [kind.__name__]
    return model


def assert_same_bits(actual, expected):
    torch, actual, expected = reference("torch"), actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert torch.equal(actual[name].view(torch.uint8), expected[name].view(torch.uint8)), name


@pytest.mark.sweep(but="None-float32|^(bert|gpt2)-.*float32|^bert-masked")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("model_type", "head"), HEADS)
def test_pytorch_to_here_and_back_is_bit_for_bit(tmp_path, model_type, head, dtype):
    labels = {"id2label": {0: "no", 1: "yes", 2: "maybe"}} if "classification" in str(head) else {}
    original = tiny.build(model_type, head, **labels).to(getattr(reference("torch"), dtype))
    original.save_pretrained(tmp_path / "source")
    for route, model in enumerate([jf.load(tmp_path / "source", dtype=dtype), jf.from_torch(original, dtype=dtype)]):
        assert model.head_name == head
        jf.export(model, tmp_path / str(route))
        back = read_back(tmp_path / str(route), type(original))
        assert_same_bits(back, original)
        assert back.config.id2label == original.config.id2label


@pytest.mark.sweep(but="^(bert|llama)$")
@pytest.mark.parametrize(
    "model_type", [name for name in tiny.FAMILIES if tiny.main_head(name) in ("masked-lm", "causal-lm")]
)
def test_an_untied_model_in_shards(tmp_path, model_type, monkeypatch):
    monkeypatch.setattr(to_pytorch, "SHARD_BYTES", 20_000)
    original = tiny.build(model_type, tie_word_embeddings=False)
    jf.export(jf.from_torch(original), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    back = read_back(tmp_path, type(original))
    assert np.array_equal(*(tiny.torch_outputs(model, IDS)["logits"] for model in (back, original)))


def test_a_new_head_and_an_override_reach_pytorch(checkpoint, tmp_path):
    changes, folder = {"num_labels": 3, "hidden_act": "relu"}, checkpoint("bert", None).folder
    model = jf.load(folder, head="token-classification", config=changes, key=jax.random.key(0))
    jf.export(model, tmp_path, tokenizer=jf.load_tokenizer(folder))
    back = read_back(tmp_path, reference("transformers").BertForTokenClassification)
    tiny.assert_close(model(IDS).logits, tiny.torch_outputs(back, IDS)["logits"], 1e-5)
    assert (tmp_path / "vocab.txt").read_bytes() == (folder / "vocab.txt").read_bytes()


def test_a_backbone_without_its_pooler_warns(checkpoint, tmp_path):
    with pytest.warns(UserWarning, match="add_pooling_layer=False"):
        jf.export(jf.load(checkpoint("bert").folder, head=None), tmp_path)


@pytest.mark.slow(but="poolings0")
@pytest.mark.parametrize("poolings", [("cls", "mean"), ("mean", "max")])
def test_sentence_transformers_loads_the_recipe(checkpoint, tmp_path, poolings):
    library, modules = reference("sentence_transformers"), reference("sentence_transformers.models")
    stages = [
        modules.Transformer(str(checkpoint("bert", None).folder), max_seq_length=12),
        modules.Pooling(tiny.WIDTH, poolings, include_prompt=False),
        modules.Dense(2 * tiny.WIDTH, 16),
        modules.Normalize(),
        modules.Dense(16, 16, bias=False, activation_function=reference("torch").nn.Identity()),
    ]
    original = library.SentenceTransformer(modules=stages, prompts={"query": "q: "}, default_prompt_name="query")
    original.save(str(source := tmp_path / "source"), create_model_card=False)
    jf.export(jf.load(source), tmp_path / "out", tokenizer=jf.load_tokenizer(source))
    back, texts = library.SentenceTransformer(str(tmp_path / "out")), ["the cat", "a text that is past the limit"]
    assert_same_bits(back, original)
    tiny.assert_close(back.encode(texts), original.encode(texts), 1e-6)


def test_turbo_npz_has_turbos_layout_and_loads_again(checkpoint, tmp_path):
    original, folder = checkpoint("bert", None, hidden_act="relu", intermediate_size=40)
    jf.export(jf.load(folder), tmp_path / "out.npz", "turbo-npz")
    expected = turbo_arrays(state_of(original))
    with np.load(tmp_path / "out.npz") as written:
        assert set(written) == set(expected)
        assert written["encoder.layer.0.attention.qkv.weight"].shape == (32, 96)
        assert all(np.array_equal(written[n], expected[n]) and written[n].flags.c_contiguous for n in expected)
    pooled = jf.load(tmp_path / "out.npz")(IDS).pooler_output
    tiny.assert_close(pooled, tiny.torch_outputs(original, IDS)["pooler_output"])


def test_no_export_leaves_out_a_head_or_a_tokenizer(checkpoint, tmp_path):
    folder, embedder = checkpoint("bert").folder, FIXTURES / "saved-v1" / "float32"
    for source, format, tokenizer, message in (
        (folder, "turbo-npz", None, "masked-lm head would be lost"),
        (folder, "stablehlo", jf.load_tokenizer(folder), "no place for a tokenizer"),
        (embedder, "pytorch", None, "cannot read text without a tokenizer"),
    ):
        with pytest.raises(jf.InputError, match=message):
            jf.export(jf.load(source), tmp_path / "out", format, tokenizer=tokenizer)
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_beside_a_program_has_the_runners_limit(checkpoint, tmp_path):
    embedder = jf.Embedder(checkpoint("xlm-roberta", None).folder, pooling="mean")
    jf.export(embedder.model, tmp_path, "stablehlo-folder", tokenizer=embedder.tokenizer)
    theirs = reference("transformers").PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    long, short = (
        reference("tokenizers").Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(["a " * 99, "a"])
    )
    assert long.ids == theirs("a " * 99, max_length=tiny.WINDOW, truncation=True)["input_ids"]
    assert short.attention_mask == [1] * 3 + [0] * (tiny.WINDOW - 3)
    assert jf.load_tokenizer(tmp_path).max_length == tiny.WINDOW


RUN_PROGRAMS = """
import pathlib, sys
sys.modules["jaxformers"] = sys.modules["flax"] = None
import jax, numpy as np
for file in pathlib.Path().glob("*.stablehlo"):
    program = jax.export.deserialize(bytearray(file.read_bytes()))
    assert program.platforms == ("cpu", "cuda", "tpu")
    for case in pathlib.Path().glob(file.stem + "-*.npz"):
        np.save(case.stem, program.call(*np.load(case).values())["logits"])
"""


@pytest.mark.slow
def test_stablehlo_runs_at_three_shapes_without_jaxformers(checkpoint, tmp_path):
    expected = {}
    for name, model_type, head in (("bert", "bert", "sequence-classification"), ("gpt2", "gpt2", "lm")):
        original, folder = checkpoint(model_type, head)
        jf.export(jf.load(folder), tmp_path / f"{name}.stablehlo", "stablehlo")
        for case, lengths in enumerate([[1], [9, 4, 6], [tiny.WINDOW, 20]]):
            ids, mask = tiny.pad(tiny.random_rows(lengths))
            types = {"token_type_ids": ids % 2} if name == "bert" else {}
            np.savez(tmp_path / f"{name}-{case}.npz", *np.int32([ids, mask, *types.values()]))
            logits = tiny.torch_outputs(original, ids, mask, **types)["logits"]
            expected[f"{name}-{case}.npy"] = logits if name == "bert" else logits * mask[..., None]
    subprocess.run([sys.executable, "-c", RUN_PROGRAMS], cwd=tmp_path, check=True)
    for file, logits in expected.items():
        tiny.assert_close(np.load(tmp_path / file), logits)


@pytest.mark.slow
@pytest.mark.sweep(but="int8")
@pytest.mark.parametrize(
    ("model_type", "head", "dtype", "cosine"),
    [("ctrl", None, "bfloat16", 0.999), ("gpt2", "lm", "int8", 0.99), ("bert", None, "float16", 0.9999)],
)
def test_stablehlo_in_other_types(checkpoint, tmp_path, model_type, head, dtype, cosine):
    original, folder = checkpoint(model_type, head)
    jf.export(jf.load(folder, dtype=dtype), tmp_path / "program", "stablehlo")
    program = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes()))

    def run(ids):
        return program.call(*np.int32([ids, ids * 0 + 1, ids * 0][: len(program.in_avals)]))["last_hidden_state"]

    expected = tiny.torch_outputs(original.base_model, IDS)["last_hidden_state"]
    assert tiny.cosines(run(IDS), expected).min() > cosine
    with pytest.raises(ValueError) as refusal:
        run(np.ones((1, tiny.WINDOW + 1), int))
    # Some versions of JAX name the limit only in the error's cause.
    assert f"length <= {tiny.WINDOW}" in f"{refusal.value} {refusal.value.__cause__}"


def test_refusals_write_nothing(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(stablehlo, "_MOST_BYTES", 1000)
    model, quantized = (jf.load(checkpoint("gpt2").folder, dtype=dtype) for dtype in ("float32", "int8"))
    for given, format, message in (
        (quantized, "pytorch", "cannot hold an int8 model"),
        (model, "turbo-npz", "only BERT, not gpt2"),
        (model, "onnx", "format='onnx' is not supported"),
        (model, "stablehlo", "a StableHLO file holds"),
        ("a name", "pytorch", "Expected a model"),
    ):
        with pytest.raises(ValueError, match=message):
            jf.export(given, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())
    (tmp_path / "out").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        jf.export(model, tmp_path / "out", "stablehlo")
    assert (tmp_path / "out").read_text() == "mine"
