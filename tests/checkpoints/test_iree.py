"""The format "mlir" compiles with IREE, whose own native program then gives PyTorch's results."""

import importlib.resources
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxformers as jf
from jaxformers import InputError
from tests import tiny, tiny_media
from tests.resources import MINILM, on_hub, reference

EXAMPLE = Path(__file__).parents[2] / "examples" / "iree"
TARGET = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]


def signature(path):
    return next(line for line in path.read_text().splitlines() if "func.func public @main" in line)


def run_on_iree(path, inputs):
    """The results by name."""
    compiler = pytest.importorskip("iree.compiler", reason="iree is not installed")
    compiler.compile_file(str(path), output_file=str(module := path.with_suffix(".vmfb")), extra_args=TARGET)
    names = re.findall(r"result\['(\w+)'\]", signature(path))
    assert names == sorted(names)
    command = [importlib.resources.files("iree._runtime_libs") / "iree-run-module", f"--module={module}"]
    for number, array in enumerate(inputs):
        np.save(file := path.with_name(f"{number}.npy"), array)
        command.append(f"--input=@{file}")
    command += [f"--output=@{path.with_name(name)}.npy" for name in names]
    subprocess.run([*command, "--device=local-task", "--function=main"], check=True, env={})
    return {name: np.load(path.with_name(f"{name}.npy")) for name in names}


def run_example(source, ids, folder):
    pytest.importorskip("iree.compiler", reason="iree is not installed")
    subprocess.run([sys.executable, EXAMPLE / "build.py", source, folder, "32"], check=True)
    subprocess.run([folder / "embed", folder / "vector.npy", *map(str, ids)], check=True, env={})
    return np.load(folder / "vector.npy")


def padded_rows():
    ids = np.array([[2, 7, 9, 11, 5, 8, 4, 3], [2, 12, 6, 3, 0, 0, 0, 0]], np.int32)
    return ids, (ids != 0).astype(np.int32)


def heads():
    for name, family in tiny.FAMILIES.items():
        yield name, tiny.main_head(name)
        if "sequence-classification" in family.heads:
            yield name, "sequence-classification"


@pytest.mark.slow
@pytest.mark.sweep(but="^(bert-masked|llama-sequence)")
@pytest.mark.parametrize(("family", "head"), list(heads()))
def test_every_family(family, head, tmp_path):
    torch, torch_model, (ids, mask) = reference("torch"), tiny.build(family, head), padded_rows()
    model, output = jf.from_torch(torch_model), tiny.output_of(head)
    ids[1, 3] = ids[0, -1] = model.config.eos_token_ids[0] if family == "bart" else 3
    # Then a row of padding, and one with an id far out of range.
    ids, mask = np.vstack([ids, 0 * ids[0], ids[0] + 2**30]), np.vstack([mask, 0 * mask[0], mask[0]])
    jf.export(model, path := tmp_path / "model.mlir", format="mlir", shape=ids.shape)
    inputs = [ids, mask, *[np.zeros_like(ids)] * (model.config.type_vocab_size > 1)]
    found = run_on_iree(path, inputs + [ids, mask] * (head == "seq2seq-lm"))[output]
    for row, length in enumerate(mask[:2].sum(1)):
        given = tiny.inputs(model, torch.from_numpy(ids[None, row, :length]).long())
        expected = torch_model(**given)[{"embedding": "text_embeds"}.get(output, output)][0].detach()
        np.testing.assert_allclose(found[row][: len(expected)], expected, atol=1e-3)
    assert np.isfinite(found[2]).all() and np.isnan(found[3]).all()


@pytest.mark.slow
def test_the_example_pools_a_padded_row(tmp_path):
    torch_model, folder = tiny.write(tmp_path / "bert", "bert", None)
    modules = reference("sentence_transformers.sentence_transformer.modules")
    stages = [modules.Transformer(str(folder)), modules.Pooling(tiny.WIDTH, "mean")]
    reference("sentence_transformers").SentenceTransformer(modules=stages, device="cpu").save(str(tmp_path / "recipe"))
    ids = [2, 7, 9, 3]
    expected = torch_model(reference("torch").tensor([ids])).last_hidden_state.mean(1).detach()
    np.testing.assert_allclose(run_example(tmp_path / "recipe", ids, tmp_path / "built"), expected, atol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["vit", "whisper"])
def test_images_and_speech(family, tmp_path):
    torch, (torch_model, folder) = reference("torch"), tiny_media.checkpoint(family)
    given = dict(jf.load_processor(folder)(tiny_media.photo() if family == "vit" else tiny_media.speech(2)))
    if family == "whisper":
        given |= {"decoder_input_ids": np.array([[5, 9, 7]], "i4"), "decoder_attention_mask": np.ones((1, 3), "i4")}
    jf.export(jf.load(folder), path := tmp_path / "model.mlir", "mlir", shape=(1,) if family == "vit" else (1, 3))
    expected = torch_model(**{name: torch.from_numpy(np.array(value)) for name, value in given.items()}).logits
    np.testing.assert_allclose(run_on_iree(path, given.values())["logits"], expected.detach(), atol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "int4"])
def test_other_types(dtype, tmp_path):
    (torch_model, folder), (ids, mask) = tiny.write(tmp_path / "bert", "bert", None), padded_rows()
    jf.export(jf.load(folder, dtype=dtype), path := tmp_path / "model.mlir", "mlir", shape=ids.shape)
    found = run_on_iree(path, [ids, mask, np.zeros_like(ids)])["last_hidden_state"][0]
    expected = torch_model(reference("torch").from_numpy(ids[:1])).last_hidden_state[0].detach().numpy()
    tolerance = {"float16": 0.01, "bfloat16": 0.05, "int8": 0.25, "int4": 0.5}[dtype]  # Those of docs/parity.md.
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.hub
@pytest.mark.sweep
def test_the_example_embeds_with_minilm(tmp_path):
    theirs = reference("sentence_transformers").SentenceTransformer(on_hub(MINILM), device="cpu")
    ids = jf.load_tokenizer(MINILM).encode(text := "No Python runs here.")
    np.testing.assert_allclose(run_example(MINILM, ids, tmp_path), theirs.encode([text]), atol=1e-3)


def test_the_text_has_fixed_shapes_its_weights_and_no_paths(checkpoint, tmp_path):
    jf.export(model := jf.load(checkpoint("t5").folder), path := tmp_path / "t5.mlir", format="mlir", shape=(2, 8, 3))
    assert re.findall(r"%arg\d+: tensor<(\w+)>", signature(path)) == ["2x8xi32", "2x8xi32", "2x3xi32", "2x3xi32"]
    text = path.read_text()
    assert len(text) > 8 * tiny.VOCAB * model.config.hidden_size
    assert not re.search(r"custom_call|elided|\.py", text)


@pytest.mark.parametrize(
    ("format", "shape", "message"),
    [
        ("mlir", None, r"needs shape=\(batch, length\)"),
        ("mlir", (1, 8, 8), "needs shape"),
        ("mlir", (0, 8), "batch"),
        ("mlir", (1, tiny.WINDOW + 1), "longer than the model's 48"),
        ("stablehlo", (1, 8), "shape is for the format 'mlir'"),
    ],
)
def test_a_bad_shape_writes_nothing(format, shape, message, checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        jf.export(jf.load(checkpoint("bert").folder), tmp_path / "bert.mlir", format, shape=shape)
    assert not any(tmp_path.iterdir())
