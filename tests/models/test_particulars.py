"""What only one family has, and checkpoints that a user resizes."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxformers as jf
from jaxformers.kernels.positions import distance_buckets
from tests import tiny
from tests.answers import recorded
from tests.resources import reference
from tests.stand_ins import state_of

KEY = jax.random.key(0)
IDS = np.array(tiny.random_rows([14]))


def test_mpnets_buckets_are_pytorchs_at_every_distance():
    torch, encoder = reference("torch"), reference("transformers.models.mpnet.modeling_mpnet").MPNetEncoder
    distances = np.arange(-600, 601)
    expected = encoder.relative_position_bucket(torch.tensor(-distances)).numpy()
    np.testing.assert_array_equal(
        distance_buckets(32, 128, causal=False)[np.clip(distances, -128, 128) + 128], expected
    )


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("albert", {"num_hidden_layers": 3, "num_hidden_groups": 2, "inner_group_num": 2}),
        ("electra", {"embedding_size": tiny.WIDTH}),
        (
            "modernbert",
            {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "decoder_bias": False, "local_attention": 7},
        ),
    ],
)
def test_other_shapes_of_a_family(checkpoint, family, config):
    original, folder = checkpoint(family, **config)
    tiny.assert_close(jf.load(folder)(IDS).logits, tiny.torch_outputs(original, IDS)["logits"])


def test_modernberts_older_keys_are_followed_and_scaling_is_refused(checkpoint, tmp_path):
    ropes = {"full_attention": {"rope_type": "default", "rope_theta": 50.0}}
    ropes["sliding_attention"] = {"rope_type": "default", "rope_theta": 3.0}
    original, source = checkpoint(
        "modernbert", rope_parameters=ropes, layer_types=["full_attention", "sliding_attention"]
    )
    folder = shutil.copytree(source, tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"global_rope_theta": 50.0, "local_rope_theta": 3.0, "position_embedding_type": "absolute"}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.assert_close(jf.load(folder)(IDS).logits, tiny.torch_outputs(original, IDS)["logits"])
    with pytest.raises(jf.CheckpointError, match="rope_type='yarn'"):
        jf.load(folder, config={"rope_parameters": {"full_attention": {"rope_type": "yarn"}}})


def test_a_new_modernbert_classifier_keeps_the_trained_layer_below_it(checkpoint):
    folder = checkpoint("modernbert").folder
    head = jf.load(folder, head="sequence-classification", key=KEY).head
    np.testing.assert_array_equal(head.dense.weight[...], load_file(folder / "model.safetensors")["head.dense.weight"])


@pytest.mark.parametrize("end", [2, 50])
def test_clips_text_is_read_from_a_whole_model_and_pooled_at_its_end(end, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    text = tiny.settings("clip_text_model", eos_token_id=end, projection_dim=512)[1]
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    torch.manual_seed(0)
    whole = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12))
    whole.eval().save_pretrained(tmp_path / "pipeline" / "text_encoder")
    rows = [[9, 50, 7, 290, 50, 290], [8, 7, 6, 5, 50, 50]]
    expected = whole.get_text_features(torch.tensor(rows)).pooler_output.detach().numpy()
    model = jf.load(tmp_path / "pipeline", subfolder="text_encoder")
    tiny.assert_close(jf.Embedder(model).embed(rows), expected, 1e-4)
    assert jf.check_parity(tmp_path / "pipeline" / "text_encoder").passed


@recorded
def spread_of_a_new_table(model):
    reference("torch").manual_seed(0)
    return type(model)(model.config).get_input_embeddings().weight.std().item()


@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert"])
def test_with_a_key_a_checkpoint_gains_words_and_loses_layers(checkpoint, family):
    original, folder = checkpoint(family)
    changes = {"vocab_size": tiny.VOCAB + 20, "num_hidden_layers": 1}
    with pytest.raises(jf.CheckpointError, match="misshapen"):
        jf.load(folder, config=changes)
    model = jf.load(folder, config=changes, key=KEY)
    table = np.asarray(model.backbone.words.weight[...])
    stored = state_of(original)
    assert any(np.array_equal(table[: tiny.VOCAB], weight) for weight in stored.values())
    new, spread = table[tiny.VOCAB :], spread_of_a_new_table(original)
    # Four standard errors each.
    assert new.std() == pytest.approx(spread, rel=4 / (2 * new.size) ** 0.5)
    assert abs(new.mean()) < 4 * spread / new.size**0.5 and len(model.backbone.blocks) == 1
    out, seen = jax.jit(lambda model: jf.inspection.probe(model, IDS, capture="blocks.0.output"))(model)
    assert out.logits.shape[-1] == tiny.VOCAB + 20
    expected = tiny.torch_outputs(original, IDS, output_hidden_states=True)["hidden_states"][1]
    tiny.assert_close(seen["blocks.0.output"], expected)


def test_mistakes_in_a_new_config_are_named():
    with pytest.raises(jf.InputError, match="'n_layers'.*'n_layer'"):
        jf.init({"model_type": "gpt2", "n_layers": 1}, key=KEY)
    with pytest.raises(jf.CheckpointError, match="'deberta'.*modernbert.*development.md#adding-a-family"):
        jf.init({"model_type": "deberta"}, key=KEY)


def test_deberta_refuses_terms_that_are_no_names():
    with pytest.raises(jf.CheckpointError, match="pos_att_type"):
        jf.init({"model_type": "deberta-v2", "pos_att_type": 3}, key=jax.random.key(0))
