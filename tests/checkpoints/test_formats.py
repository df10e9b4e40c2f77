"""Every format in, against PyTorch."""

import copy
import shutil
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxformers as jf
from tests import tiny
from tests.answers import recorded
from tests.checkpoints.formats import ANY_ARCHITECTURE, FORMATS, state_of, write
from tests.resources import reference

IDS = np.array(tiny.random_rows([7, 7]))
FLAX = Path(__file__).parents[1] / "fixtures" / "flax"
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
every_format = pytest.mark.parametrize("format", FORMATS)
formats_with_heads = pytest.mark.parametrize("format", ANY_ARCHITECTURE)


def assert_matches(model, torch_model):
    assert_gives(model, tiny.torch_outputs(torch_model, IDS))


def assert_gives(model, expected):
    output = model(IDS)
    for name in ("logits",) if "logits" in expected else expected:
        tiny.assert_close(getattr(output, name), expected[name])


@recorded
def outputs_of_rounded_weights(model, dtype, ids):
    return tiny.torch_outputs(copy.deepcopy(model).to(getattr(reference("torch"), dtype)).float(), ids)


def without(state, *parts):
    return {name: value for name, value in state.items() if not any(part in name for part in parts)}


@every_format
@pytest.mark.parametrize("prefix", ["", "bert."])
def test_prefixes_and_old_norm_names_give_the_same_model(checkpoint, tmp_path, format, prefix):
    original = checkpoint("bert", None).torch
    state = {
        prefix + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in state_of(original).items()
    }
    assert_matches(jf.load(write(tmp_path, format, state, original.config)), original)


@formats_with_heads
@pytest.mark.parametrize("left_out", [WORDS, DECODER, "nothing"])
def test_a_tied_table_is_one_leaf_under_either_name_or_both(checkpoint, tmp_path, format, left_out):
    original = checkpoint("bert").torch
    model = jf.load(write(tmp_path, format, without(state_of(original), left_out), original.config))
    assert_matches(model, original)
    assert [leaf.shape for leaf in jax.tree.leaves(model)].count((tiny.VOCAB, tiny.WIDTH)) == 1


@formats_with_heads
def test_an_untied_head_is_used_whatever_the_config_says(checkpoint, tmp_path, format):
    original = checkpoint("bert", tie_word_embeddings=False).torch
    assert_matches(jf.load(write(tmp_path, format, state_of(original), original.config)), original)
    assert_matches(jf.load(tmp_path, config={"tie_word_embeddings": True}), original)


@formats_with_heads
def test_gpt2_with_its_old_mask_buffers(checkpoint, tmp_path, format):
    original = checkpoint("gpt2").torch
    buffers = {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.uint8), "h.1.attn.masked_bias": np.array(-1e4, np.float32)}
    assert_matches(jf.load(write(tmp_path, format, state_of(original) | buffers, original.config)), original)


@every_format
def test_known_leftovers_pass_silently(checkpoint, tmp_path, format, recwarn):
    original = checkpoint("bert", None).torch
    extra = {"embeddings.position_ids": np.arange(48)[None], "cls.seq_relationship.bias": np.ones(2, np.float32)}
    write(tmp_path, format, state_of(original) | extra, original.config)
    recwarn.clear()
    model = jf.load(tmp_path)
    assert not recwarn.list
    assert_matches(model, original)


@every_format
def test_a_missing_pooler_matters_only_when_asked_for(checkpoint, tmp_path, format):
    original = checkpoint("bert", None).torch
    output = jf.load(write(tmp_path, format, without(state_of(original), "pooler"), original.config))(IDS)
    tiny.assert_close(output.last_hidden_state, tiny.torch_outputs(original, IDS)["last_hidden_state"])
    assert output.pooler_output is None
    with pytest.raises(ValueError, match="pooler"):
        jf.Encoder(tmp_path).encode(IDS.tolist(), use_pooler=True)


@pytest.mark.parametrize(
    ("format", "dtype"), [(f, t) for f in FORMATS for t in ("float16", "bfloat16") if (f, t) != ("npz", "bfloat16")]
)
def test_the_files_type_does_not_decide_the_models(checkpoint, tmp_path, format, dtype):
    original = checkpoint("bert", None).torch
    state = {name: value.astype(getattr(ml_dtypes, dtype, dtype)) for name, value in state_of(original).items()}
    model = jf.load(write(tmp_path, format, state, original.config.to_dict() | {"dtype": dtype}))
    assert model.dtype == "float32"
    assert_gives(model, outputs_of_rounded_weights(original, dtype, IDS))
    table = np.asarray(jf.load(tmp_path, dtype=dtype).backbone.words.weight.get_value())
    assert table.tobytes() == state["embeddings.word_embeddings.weight"].tobytes()


@every_format
def test_another_activation_and_epsilon_are_followed_and_other_maths_refused(checkpoint, tmp_path, format):
    original = checkpoint("bert", None, hidden_act="relu", layer_norm_eps=0.1).torch
    assert_matches(jf.load(write(tmp_path, format, state_of(original), original.config)), original)
    for key, value in {"position_embedding_type": "relative_key", "hidden_act": "mish", "is_decoder": True}.items():
        write(tmp_path, format, state_of(original), original.config.to_dict() | {key: value})
        with pytest.raises(ValueError, match=f"{key}={value!r}"):
            jf.load(tmp_path)


def test_overrides_use_the_checkpoints_own_keys(checkpoint):
    changes = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}
    folder = checkpoint("gpt2").folder
    assert_matches(jf.load(folder, config=changes), checkpoint("gpt2", **changes).torch)
    with pytest.raises(ValueError, match="Use 'activation_function'"):
        jf.load(folder, config={"hidden_act": "relu"})
    with pytest.raises(ValueError, match="Did you mean 'n_layer'"):
        jf.load(folder, config={"n_layers": 1})


def test_a_head_that_is_lacking_needs_a_key(checkpoint):
    original, folder = checkpoint("bert")
    with pytest.raises(ValueError, match=r"has the 'masked-lm' head, not the 'sequence-classification'.*key="):
        jf.load(folder, head="sequence-classification")
    with pytest.raises(ValueError, match="key=0 is not a random key"):
        jf.load(folder, head="sequence-classification", key=0)
    with pytest.raises(ValueError, match="head='causal-lm' is not supported"):
        jf.load(folder, head="causal-lm")
    first, again, other = (
        jf.load(folder, head="sequence-classification", config={"num_labels": 3}, key=jax.random.key(seed))(IDS)
        for seed in (0, 0, 1)
    )
    assert first.logits.shape == (2, 3)
    assert np.array_equal(first.logits, again.logits) and not np.allclose(first.logits, other.logits)
    tiny.assert_close(first.last_hidden_state, tiny.torch_outputs(original.base_model, IDS)["last_hidden_state"])


def test_a_key_replaces_a_trained_head_only_when_it_does_not_fit(checkpoint):
    (original, folder), key = checkpoint("bert", "sequence-classification"), jax.random.key(0)
    assert_matches(jf.load(folder, key=key), original)
    assert_matches(jf.load(folder, head=None), original.base_model)
    with pytest.raises(ValueError, match=r"classifier.weight is float32\[2, 32\], not float\[5, 32\]"):
        jf.load(folder, config={"num_labels": 5})
    assert jf.load(folder, config={"num_labels": 5}, key=key)(IDS).logits.shape == (2, 5)
    # The same names and shapes, but trained for another task.
    with pytest.raises(ValueError, match="not the 'token-classification' head"):
        jf.load(folder, head="token-classification")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_tensors_that_are_views_of_one_storage(checkpoint, tmp_path, zipped):
    torch, (original, folder) = reference("torch"), checkpoint("gpt2")
    state = original.state_dict()
    flat = torch.cat([value.t().flatten() for value in state.values()])
    pieces = flat.split([value.numel() for value in state.values()])
    views = {name: piece.view(state[name].shape[::-1]).t() for name, piece in zip(state, pieces, strict=True)}
    torch.save(views, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    shutil.copy(folder / "config.json", tmp_path)
    assert_matches(jf.load(tmp_path), original)


@pytest.mark.parametrize("name", ["bert", "gpt2-sharded", "roberta", "distilbert", "t5", "bart", "marian"])
def test_files_that_transformers_4_wrote_need_no_pytorch(name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    folder = shutil.copytree(FLAX / name, tmp_path / name)
    (folder / "pytorch_model.bin").write_bytes(b"passed over")
    with np.load(folder / "expected.npz") as expected:
        inputs = {name: ids for name, ids in expected.items() if name != "logits"}
        tiny.assert_close(jf.load(folder)(**inputs).logits, expected["logits"])


def test_a_pickle_without_pytorch_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    shutil.copy(FLAX / "bert" / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match=r'pytorch_model.bin .* needs torch.*pip install "\.\[torch\]"'):
        jf.load(tmp_path)


def test_a_bare_npz_needs_only_its_number_of_heads(checkpoint, tmp_path):
    original = checkpoint("bert", None).torch
    (write(tmp_path, "npz", state_of(original), {}) / "config.json").unlink()
    with pytest.raises(ValueError, match="how many attention heads"):
        jf.load(tmp_path / "bert.npz")
    assert_matches(jf.load(tmp_path / "bert.npz", config={"num_attention_heads": 4}), original)
    np.savez(tmp_path / "plain.npz", **state_of(original))
    with pytest.raises(ValueError, match="not in TurboTransformers' layout"):
        jf.load(tmp_path / "plain.npz")


@pytest.mark.sweep(but="^(bert|llama|t5)$")
@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_from_torch_copies_the_weights(checkpoint, model_type):
    original = checkpoint(model_type).torch
    trained = copy.deepcopy(original)
    model = jf.from_torch(trained)
    for weight in trained.parameters():
        weight.data.zero_()
    output, ids = tiny.output_of(model.head_name), np.array(tiny.random_rows([7, 7]))
    tiny.assert_close(getattr(model(**tiny.inputs(model, ids)), output), tiny.torch_outputs(original, ids)[output])


def test_from_torch_refuses_what_it_cannot_copy(checkpoint):
    original = checkpoint("bert").torch
    with pytest.raises(ValueError, match="not a Embedding"):
        jf.from_torch(original.get_input_embeddings())
    with pytest.raises(ValueError, match=r"jf\.quantize"):
        jf.from_torch(original, dtype="int8")
    with pytest.raises(ValueError, match="without values"):
        jf.from_torch(copy.deepcopy(original).to("meta"))
