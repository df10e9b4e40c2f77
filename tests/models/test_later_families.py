"""What the family suite does not reach: other settings, the forms in which checkpoints are published, and long rows."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

import jaxformers as jf
from jaxformers.kernels.experts import routed_linear
from jaxformers.kernels.linear import linear
from jaxformers.kernels.matrices.int8 import to_int8
from jaxformers.models.weights import with_weights
from tests import tiny
from tests.answers import recorded
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.kernels.cases import each_back_end, normal
from tests.models.test_language_models import with_config
from tests.resources import needs_pytorch, reference
from tests.stand_ins import state_of

ROWS = tiny.random_rows([20, 3, 11])
IDS = np.array(ROWS[:1])
V3 = {"position_biased_input": False, "type_vocab_size": 0, "conv_kernel_size": 0}


def assert_rows_match(model, original, tolerance=1e-4):
    found = jf.Encoder(model).encode(ROWS, pooling=None)
    for states, row in zip(found, ROWS, strict=True):
        tiny.assert_close(states, tiny.torch_outputs(original, [row])["last_hidden_state"][0], tolerance)


@pytest.mark.sweep(but="gemma3_text|deberta-v2-config1")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("deberta-v2", V3),
        (
            "deberta-v2",
            {"position_buckets": -1, "pos_att_type": ["p2c"], "norm_rel_ebd": "none", "conv_kernel_size": 5},
        ),
        ("deberta-v2", {"relative_attention": False, "norm_rel_ebd": "none"}),
        ("gte", {"type_vocab_size": 0}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [1], "moe_intermediate_size": 12},
        ),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"], "linear_num_value_heads": 2}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": False}),
    ],
)
def test_other_shapes_of_a_family(checkpoint, family, config):
    original, folder = checkpoint(family, None, **config)
    assert_rows_match(jf.load(folder), original)


def test_deberta_v3_passes_over_its_tokenizers_segments(checkpoint):
    original, folder = checkpoint("deberta-v2", None, **V3)
    batch = jf.load_tokenizer(folder)(["the cat"], ["a cat"])
    assert batch["token_type_ids"].any()
    expected = tiny.torch_outputs(original, batch["input_ids"], token_type_ids=batch["token_type_ids"])
    tiny.assert_close(jf.load(folder)(**batch).last_hidden_state, expected["last_hidden_state"], 1e-4)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "no causal head"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
        ("deberta-v2", {"share_att_key": False}, "share_att_key"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic_bert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, family, config, message, tmp_path):
    with pytest.raises((jf.CheckpointError, jf.InputError), match=message):
        jf.load(with_config(checkpoint(family).folder, tmp_path / "changed", **config))


@pytest.mark.parametrize("family", ["qwen3_moe", "nomic_bert", "gte"])
def test_the_names_of_a_live_model_give_what_those_of_its_file_do(checkpoint, family, tmp_path):
    original, folder = checkpoint(family)
    live = with_config(folder, tmp_path / "live")
    assert state_of(original).keys() - load_file(folder / "model.safetensors").keys() - {"lm_head.weight"}
    save_file(state_of(original), live / "model.safetensors")
    assert all(map(np.array_equal, jax.tree.leaves(jf.load(live)), jax.tree.leaves(jf.load(folder))))


def test_nomics_own_keys_are_read_and_its_code_is_not_passed_on(checkpoint, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 300.0}
    original, folder = checkpoint("nomic_bert", None, rope_parameters=rope, max_position_embeddings=8, head_dim=8)
    config = {"model_type": "nomic_bert", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40, "n_positions": 48}
    config |= {
        "layer_norm_epsilon": 1e-3,
        "rotary_emb_base": 300,
        "rotary_scaling_factor": 2,
        "max_trained_positions": 8,
    }
    config |= {"vocab_size": 300, "type_vocab_size": 3, "hidden_act": "gelu", "activation_function": "swiglu"}
    older = with_config(folder, tmp_path / "older")
    (older / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "someone/else--code.Model"}}))
    model = jf.load(older)
    expected = tiny.torch_outputs(original, IDS)["last_hidden_state"]
    tiny.assert_close(model(IDS).last_hidden_state, expected, 1e-4)
    jf.export(model, tmp_path / "exported")
    assert "auto_map" not in json.loads((tmp_path / "exported/config.json").read_text())


def test_gtes_first_type_has_the_rates_of_its_paper(checkpoint, tmp_path):
    changes = {"model_type": "new", "rope_theta": 20000, "rope_scaling": {"type": "ntk", "factor": 8.0}}
    model = jf.load(
        with_config(
            checkpoint("gte").folder, tmp_path / "new", ["rope_parameters"], architectures=["NewModel"], **changes
        )
    )
    assert (model.config.model_type, model.head_name, model.config.max_length) == ("gte", None, tiny.WINDOW)
    np.testing.assert_allclose(
        model.backbone.spec.rotaries[0].rates, 160000 ** -(np.arange(4) / 4) / 8 ** (2 / 8), 1e-6
    )


VISION = {
    "gemma3": {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    | {"num_attention_heads": 1, "image_size": 32, "patch_size": 2},
    "qwen3_5": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32},
}


@needs_pytorch
@pytest.mark.slow
@pytest.mark.parametrize("whole", VISION)
def test_a_text_model_loads_from_beside_its_vision_tower(whole, tmp_path):
    torch, transformers = reference("torch"), reference("transformers")
    text = tiny.settings(f"{whole}_text", final_logit_softcapping=None)[1]
    config = transformers.AutoConfig.for_model(
        whole, text_config=json.loads(json.dumps(text)), vision_config=VISION[whole]
    )
    original = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in original.named_parameters():
            weight.copy_(torch.from_numpy(tiny.draw(name, tuple(weight.shape))))
    original.save_pretrained(tmp_path)
    expected = tiny.torch_outputs(original, IDS)["logits"]
    for model in (jf.load(tmp_path), jf.from_torch(original)):
        assert (model.config.model_type, model.head_name) == (f"{whole}_text", "causal-lm")
        tiny.assert_close(model(IDS).logits, expected, 1e-4)
    assert jf.check_parity(tmp_path).passed


@recorded
def greedy_alone(model, row, count):
    """Dynamic scaling remembers the longest row that it has seen, until it sees a short one."""
    tiny.torch_outputs(model, [row[:2]])
    return transformers_generate(model, row, max_new_tokens=count, min_new_tokens=count)


@pytest.mark.slow
def test_dynamic_scaling_turns_each_row_by_its_own_length(checkpoint):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
    original, folder = checkpoint("llama", rope_parameters=rope, max_position_embeddings=12)
    generator = jf.Generator(folder)
    assert generator.model.config.max_length == 48
    for found, row in zip(generator.generate(ROWS, max_new_tokens=12, min_new_tokens=12), ROWS, strict=True):
        assert_same_generations(found, greedy_alone(original, row, 12))
    ids, mask = tiny.pad(ROWS)
    for logits, row in zip(generator.model(ids, mask).logits, ROWS, strict=True):
        tiny.assert_close(logits[: len(row)], generator.model(row).logits, 1e-4)


@pytest.mark.slow
def test_longrope_computes_a_text_again_when_it_passes_the_original_length(checkpoint):
    original, folder = checkpoint("phi3")
    generator, options = jf.Generator(folder), {"max_new_tokens": 14, "min_new_tokens": 14}
    for found, row in zip(generator.generate(ROWS, **options), ROWS, strict=True):
        assert_same_generations(found, transformers_generate(original, row, use_cache=False, **options))


def test_no_token_is_dropped_when_all_choose_the_same_experts_in_a_tie(checkpoint):
    model = jf.load(checkpoint("qwen3_moe").folder)
    tied = with_weights(model, {"backbone.blocks.1.feed_forward.router.weight": jax.numpy.zeros((6, tiny.WIDTH))})
    names = ["1.feed_forward.up.input", "1.feed_forward.up.output", "1.feed_forward.shares"]
    x, y, shares = map(jf.inspection.probe(tied, IDS, capture=names)[1].__getitem__, names)
    first_two = np.asarray(model.backbone.blocks[1].feed_forward.up.weight[...])[:256]
    tiny.assert_close(y.reshape(20, -1), x[0] @ first_two.T, 1e-5)
    assert (np.asarray(shares) == 0.5).all()


@each_back_end
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("is_int8", [False, True])
def test_a_routed_product_is_a_part_of_the_whole_one(implementation, rows, is_int8):
    rng = np.random.default_rng(0)
    x, weight, chosen = normal(rng, rows, 130), normal(rng, 5 * 64, 130), rng.integers(-1, 4, (rows, 2), np.int32)
    matrix = to_int8(weight, normal(rng, 130), np.exp(normal(rng, 130) / 2)) if is_int8 else weight
    whole = np.asarray(linear(x, matrix, implementation=implementation)).reshape(rows, 5, 64)
    expected = np.take_along_axis(whole, chosen[..., None], 1) * (chosen >= 0)[..., None]
    tiny.assert_close(routed_linear(x, matrix, chosen, count=5, implementation=implementation), expected, 1e-4)


@pytest.mark.slow
def test_experts_are_quantized_and_each_device_holds_its_own(checkpoint):
    model = jf.quantize(jf.load(checkpoint("qwen3_moe").folder), ROWS)
    split = jf.Encoder(model, mesh=Mesh(np.array(jax.devices()[:2]), ("model",))).model
    values = split.backbone.blocks[1].feed_forward.up.weight.get_value().values
    assert values.dtype == np.uint8 and values.addressable_shards[0].data.size * 2 == values.size
    assert np.median(tiny.cosines(split(IDS).logits, model(IDS).logits)) > 0.999


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_head_that_differs_from_its_tied_table_is_used_and_exported(checkpoint, family, tmp_path):
    folder = with_config(checkpoint(family).folder, tmp_path / "changed")
    head = tiny.draw("another", (tiny.VOCAB, tiny.WIDTH))
    save_file(load_file(folder / "model.safetensors") | {"lm_head.weight": head}, folder / "model.safetensors")
    model, kind = jf.load(folder), type(checkpoint(family).torch)
    jf.export(model, tmp_path / "exported")
    for source in (folder, tmp_path / "exported"):
        reference("torch")
        expected = tiny.torch_outputs(kind.from_pretrained(source), IDS)["logits"]
        tiny.assert_close(model(**tiny.inputs(model, IDS)).logits, expected, 1e-4)


def test_barts_oldest_way_to_force_its_first_token(checkpoint, tmp_path):
    folder = with_config(checkpoint("bart").folder, tmp_path / "old", force_bos_token_to_be_generated=True)
    assert jf.Generator(folder).generate(ROWS[1], max_new_tokens=3).token_ids[0] != 0
    (folder / "generation_config.json").unlink()
    assert jf.Generator(folder).generate(ROWS[1], max_new_tokens=3).token_ids[0] == 0


def test_num_labels_starts_a_classifier_and_keeps_one_that_fits(checkpoint):
    folder = checkpoint("bert").folder
    model = jf.load(folder, num_labels=3)
    assert model.head_name == "sequence-classification" and model(IDS).logits.shape == (1, 3)
    assert all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(jf.load(folder, num_labels=3))))
    original, tagger = checkpoint("bert", "token-classification")
    tiny.assert_close(jf.load(tagger, num_labels=2)(IDS).logits, tiny.torch_outputs(original, IDS)["logits"])
    assert jf.load(tagger, num_labels=5)(IDS).logits.shape == (1, 20, 5)
    with pytest.raises(jf.InputError, match="num_labels"):
        jf.load(folder, num_labels=3, head="masked-lm")
