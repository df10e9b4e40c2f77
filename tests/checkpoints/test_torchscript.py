"""Files from torch.jit.save load without PyTorch, as strictly as any others, and run nothing."""

import json
import os
import pickle
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest

import jaxformers as jf
from jaxformers import CheckpointError, InputError
from jaxformers.cli import main
from tests import tiny, tiny_media
from tests.resources import BERT, MINILM, on_hub, reference

IDS = np.array([[2, 7, 9, 11, 5, 3]])


def wrap(model, output, **parts):
    torch = reference("torch")

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model
            for name, part in parts.items():
                setattr(self, name, part)

        def forward(self, ids):
            decoding = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            caching = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
            return getattr(model(ids, **decoding, **caching), output)

    return Wrapper().eval()


def trace(module, path, *inputs, freeze=False):
    """Saves the trace, and gives the module's own result."""
    torch = reference("torch")
    inputs = tuple(map(torch.from_numpy, inputs or (IDS,)))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(module, inputs, strict=False, check_trace=False)
        torch.jit.save(torch.jit.freeze(traced) if freeze else traced, path)
        return module(*inputs)


@pytest.fixture
def bert(tmp_path):
    """A backbone's folder without its weights, the trace, and its pooled output."""
    model, folder = tiny.write(tmp_path / "bert", "bert", None)
    (folder / "model.safetensors").unlink()
    return folder, tmp_path / "bert.pt", trace(model, tmp_path / "bert.pt")["pooler_output"].numpy()


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: change(name.partition("/")[2], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            if content is not None:
                archive.writestr(name, content)


@pytest.mark.sweep(but="^(bert|gpt2|llama|t5)$")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_in_a_wrapper(family, tmp_path):
    torch_model, output = tiny.build(family), tiny.output_of(tiny.main_head(family))
    wrapper = wrap(torch_model, {"embedding": "text_embeds"}.get(output, output))
    expected = trace(wrapper, tmp_path / "model.pt")
    model = jf.load(tmp_path / "model.pt", config=torch_model.config.to_dict())
    assert model.head_name == tiny.main_head(family)
    np.testing.assert_allclose(getattr(model(**tiny.inputs(model, IDS)), output), expected, atol=1e-3)


@pytest.mark.sweep(but="^vit$")
@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_an_image_model(family, tmp_path):
    torch_model, folder = tiny_media.checkpoint(family)
    pixels = np.array(jf.load_processor(folder)(tiny_media.photo())["pixel_values"])
    expected = trace(torch_model, tmp_path / "model.pt", pixels)["logits"]
    model = jf.load(tmp_path / "model.pt", config=folder)
    np.testing.assert_allclose(model(pixel_values=pixels).logits, expected, atol=1e-3)


def test_each_way_to_give_the_config(bert):
    folder, path, expected = bert
    keys = json.loads((folder / "config.json").read_text())
    (other := path.with_name("SIZES.JSON")).write_text(json.dumps(keys))
    typed = {"model_type": "bert", "vocab_size": tiny.VOCAB, **tiny.CONFIGS["bert"]}
    for config in (folder, str(folder), folder / "config.json", other, keys, typed):
        model = jf.load(path, config=config)
        assert model.head_name is None
        np.testing.assert_allclose(model(IDS).pooler_output, expected, atol=1e-3)


def test_the_traced_class_decides_the_head(bert, tmp_path):
    folder, path, _ = bert
    classifier = tiny.build("bert", "sequence-classification", num_labels=3)
    expected = trace(classifier, path)["logits"]
    with pytest.raises(CheckpointError, match=r"misshapen: classifier.weight is float32\[3, 32\]"):
        jf.load(path, config=folder)
    np.testing.assert_allclose(jf.load(path, config=folder, num_labels=3)(IDS).logits, expected, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_dict_with_views_of_one_storage(bert, dtype):
    folder, path, _ = bert
    torch, model = reference("torch"), tiny.build("bert", None)
    state = model.to(getattr(torch, dtype)).state_dict()
    names = ["pooler.dense.weight", "encoder.layer.0.output.dense.weight"]
    joined = torch.cat([state[name].T for name in names])
    state.update(zip(names, (half.T for half in joined.chunk(2)), strict=True))
    torch.save(state, path)
    expected = model.float()(torch.from_numpy(IDS)).pooler_output.detach()
    np.testing.assert_allclose(jf.load(path, config=folder)(IDS).pooler_output, expected, atol=1e-3)


def test_a_subclass_is_a_wrapper_too(bert):
    folder, path, expected = bert

    class Pooled(reference("transformers").BertModel):
        def forward(self, ids):
            return super().forward(ids).pooler_output

    model = tiny.build("bert", None)
    model.__class__ = Pooled
    trace(model, path)
    np.testing.assert_allclose(jf.load(path, config=folder)(IDS).pooler_output, expected, atol=1e-3)


def test_converting_needs_no_pytorch(bert, tmp_path):
    folder, path, expected = bert
    script = "import sys; sys.modules.update(torch=None, transformers=None); import jaxformers.cli as c; exit(c.main())"
    arguments = ["convert", path, "--config", folder, "--output", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    np.testing.assert_allclose(jf.load(tmp_path / "out")(IDS).pooler_output, expected, atol=1e-3)
    assert jf.load_tokenizer(tmp_path / "out").encode("the cat") == jf.load_tokenizer(folder).encode("the cat")


def test_int8_calibrates_with_the_tokenizer_of_the_config(bert):
    folder, path, expected = bert
    np.testing.assert_allclose(jf.load(path, config=folder, dtype="int8")(IDS).pooler_output, expected, atol=0.1)


def test_a_missing_or_wrong_config(bert, tmp_path, capsys):
    folder, path, _ = bert
    keys = json.loads((folder / "config.json").read_text())
    with pytest.raises(CheckpointError, match="weights of a BertModel, but not its config. Give config="):
        jf.load(path)
    assert main(["convert", str(path), "-o", str(tmp_path / "out")]) != 0
    assert "--config" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="holds a BertModel, but the config is for roberta"):
        jf.load(path, config=keys | {"model_type": "roberta"})
    with pytest.raises(CheckpointError, match="unknown: encoder.layer.1"):
        jf.load(path, config=keys | {"num_hidden_layers": 1})
    with pytest.raises(CheckpointError, match="missing: encoder.layer.2"):
        jf.load(path, config=keys | {"num_hidden_layers": 3})
    with pytest.raises(InputError, match="to_dict"):
        jf.load(path, config=reference("transformers").BertConfig())
    with pytest.raises(InputError, match="Only a TorchScript file"):
        jf.load(folder, config=folder)
    with pytest.raises(CheckpointError, match="There is no file"):
        jf.load(tmp_path / "absent.pt", config=folder)


def test_what_cannot_be_carried_over_is_refused(bert):
    folder, path, _ = bert
    torch, model = reference("torch"), tiny.build("bert", None)
    trace(wrap(model, "pooler_output", classifier=torch.nn.Linear(32, 2)), path)
    with pytest.raises(CheckpointError, match="weights of its own beside its BertModel: classifier"):
        jf.load(path, config=folder)
    trace(wrap(model, "pooler_output"), path, freeze=True)
    with pytest.raises(CheckpointError, match="before torch.jit.freeze"):
        jf.load(path, config=folder)
    torch.save(model.pooler, path)
    with pytest.raises(CheckpointError, match="would run 'transformers.*BertPooler.*state_dict"):
        jf.load(path, config=folder)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_file_that_would_run_code_is_refused(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(path := tmp_path / "trap.pt", "w") as archive:
        archive.writestr("trap/data.pkl", trap := pickle.dumps(Trap(), protocol))
    with pytest.raises(CheckpointError, match="would run"):
        jf.load(path, config={"model_type": "bert"})
    assert not (tmp_path / "ran").exists()
    pickle.loads(trap)
    assert (tmp_path / "ran").exists()


def test_a_module_that_holds_itself(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "loop.pt", "w") as archive:
        archive.writestr("loop/data.pkl", b"\x80\x02c__torch__\nA\n)\x81q\x00}X\x01\x00\x00\x00ah\x00sb.")
    with pytest.raises(CheckpointError, match="damaged"):
        jf.load(path, config={"model_type": "bert"})


def test_damage_is_named(bert):
    folder, path, _ = bert
    whole = path.read_bytes()
    changes = [
        lambda name, content: content[:-4] if name == "data/2" else content,
        lambda name, content: None if name == "data/2" else content,
        lambda name, content: content[: len(content) // 2] if name == "data.pkl" else content,
    ]
    for change in changes:
        path.write_bytes(whole)
        rewrite(path, change)
        with pytest.raises(CheckpointError, match="bert.pt is damaged"):
            jf.load(path, config=folder)
    for content in (b"", whole[: len(whole) // 2], whole[:20_000] + bytes(64) + whole[20_064:]):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match="bert.pt is.* cut short"):
            jf.load(path, config=folder)


@pytest.mark.hub
@pytest.mark.sweep
def test_real_bert(tmp_path):
    torch_model = reference("transformers").AutoModel.from_pretrained(on_hub(BERT)).eval()
    ids = np.array([jf.load_tokenizer(BERT).encode("A traced model needs no PyTorch.")])
    expected = trace(wrap(torch_model, "pooler_output"), tmp_path / "bert.pt", ids)
    np.testing.assert_allclose(jf.load(tmp_path / "bert.pt", config=BERT)(ids).pooler_output, expected, atol=1e-3)


@pytest.mark.hub
def test_the_recipe_comes_with_the_config(tmp_path):
    theirs = reference("sentence_transformers").SentenceTransformer(on_hub(MINILM), device="cpu")
    trace(theirs[0].auto_model.eval(), tmp_path / "minilm.pt")
    embedder = jf.Embedder(jf.load(tmp_path / "minilm.pt", config=MINILM), tokenizer=jf.load_tokenizer(MINILM))
    np.testing.assert_allclose(embedder.embed(["A cat sleeps."]), theirs.encode(["A cat sleeps."]), atol=1e-3)
