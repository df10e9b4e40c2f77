"""What the Llamas, Qwens and GPT-NeoX have beyond the family suite: rotary variants, windows and their keys."""

import json
import shutil

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.checkpoints.names import Stored
from tests import tiny
from tests.decoding.expected import assert_same_generations, transformers_generate
from tests.resources import reference

# Longer than every window and original length here.
ROWS = tiny.random_rows([40, 3, 6])
IDS = np.array(ROWS[:1])
SHORT = {"original_max_position_embeddings": 16}
ROTARY = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 2.0, **SHORT},
    "yarn": {"rope_type": "yarn", "factor": 3.0, **SHORT},
    "yarn-tuned": {"rope_type": "yarn", "factor": 3.0, "beta_fast": 2, "beta_slow": 0.1, "truncate": False, **SHORT}
    | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "yarn-gain": {"rope_type": "yarn", "factor": 3.0, "attention_factor": 0.7, **SHORT},
}


def with_config(source, folder, without=(), **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "variant"), [*(("llama", variant) for variant in ROTARY), ("gpt_neox", "yarn"), ("qwen3", "yarn")]
)
def test_scaled_rotary_positions_in_both_spellings(checkpoint, family, variant, tmp_path):
    original, folder = checkpoint(family, rope_parameters=ROTARY[variant] | {"rope_theta": 50.0})
    expected, model = tiny.torch_outputs(original, IDS)["logits"], jf.load(folder)
    tiny.assert_close(model(IDS).logits, expected, 1e-4)

    scaling = {key.removeprefix("rope_"): value for key, value in ROTARY[variant].items()}
    older = {"rotary_emb_base": 50.0, "rotary_pct": 0.5} if family == "gpt_neox" else {"rope_theta": 50.0}
    again = jf.load(with_config(folder, tmp_path / "older", ["rope_parameters"], rope_scaling=scaling, **older))
    assert again.backbone.spec == model.backbone.spec


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["linear", "llama3", "yarn"])
def test_scaled_rotary_positions_in_a_cache(checkpoint, variant):
    original, folder = checkpoint("llama", rope_parameters=ROTARY[variant] | {"rope_theta": 50.0})
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    for ours, row in zip(jf.Generator(folder).generate(ROWS, **options), ROWS, strict=True):
        assert_same_generations(ours, transformers_generate(original, row, **options))


@pytest.mark.sweep(but="1-(llama|mistral)|3-qwen2")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt_neox"])
@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_generation_across_the_edge_of_a_window(checkpoint, family, beams):
    original, folder = checkpoint(family)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": beams}
    for ours, row in zip(jf.Generator(folder).generate(ROWS, **options), ROWS, strict=True):
        assert_same_generations(ours, transformers_generate(original, row, **options))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": None, "hidden_size": 30, "head_dim": 6}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
    ],
)
def test_other_shapes_of_a_family(checkpoint, family, config):
    original, folder = checkpoint(family, **config)
    tiny.assert_close(jf.load(folder)(IDS).logits, tiny.torch_outputs(original, IDS)["logits"], 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_type='proportional'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "short_factor must list 4 numbers"),
        ({"rope_scaling": {"type": "linear"}}, "factor=None"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads=3"),
        ({"head_dim": 7}, "head_dim=7"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"layer_types": ["full_attention"] * 2}, "layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, config, message, tmp_path):
    with pytest.raises(jf.CheckpointError, match=message):
        jf.load(with_config(checkpoint("mistral").folder, tmp_path / "changed", **config))


def test_scaling_lengthens_a_window_that_was_stated_before_it(checkpoint):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": tiny.WINDOW}
    assert jf.load(checkpoint("qwen2").folder, config={"rope_scaling": scaling}).config.max_length == 4 * tiny.WINDOW


def test_a_mesh_with_more_devices_than_key_heads_is_refused(checkpoint):
    with pytest.raises(jf.InputError, match="2 key heads.*axis of 4"):
        jf.load(checkpoint("llama").folder, mesh=Mesh(jax.devices(), ("model",)))


def test_the_cache_follows_the_text_and_not_the_window(checkpoint):
    model = jf.load(checkpoint("llama").folder, config={"max_position_embeddings": 131072})
    generator = jf.Generator(model)
    result = generator.generate(ROWS[1], max_new_tokens=100_000, forced_eos_token_id=2, eos_token_id=range(0, 300, 3))
    assert generator._engine._schedulers[0].tables.allocator.touched == -(-(len(ROWS[1] + result.token_ids) - 1) // 16)


def test_int8_is_the_same_read_a_block_at_a_time(checkpoint, monkeypatch):
    folder = checkpoint("llama", num_hidden_layers=3).folder
    expected = jf.quantize(jf.load(folder), tokenizer=jf.load_tokenizer(folder))
    events, quantize = [], jf.quantize.__globals__
    to_int8, join = quantize["to_int8"], Stored.join
    monkeypatch.setitem(quantize, "to_int8", lambda *given: events.append("q") or to_int8(*given))
    monkeypatch.setattr(
        Stored, "join", lambda self, parts: events.append("r" * (len(self.shape) == 2)) or join(self, parts)
    )
    for load in (lambda: jf.load(folder, dtype="int8"), lambda: jf.Generator(folder, dtype="int8").model):
        events.clear()
        assert all(map(np.array_equal, jax.tree.leaves(load()), jax.tree.leaves(expected)))
        assert "".join(events) == "r" + "rrrrqqqq" * 3 + "q"  # The word table is read first and quantized last.


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_last_token_recipe_with_prompts(include_prompt, tmp_path):
    library = reference("sentence_transformers")
    modules = reference("sentence_transformers.sentence_transformer.modules")
    folder = tiny.write(tmp_path / "base", "qwen3").folder
    stages = [
        modules.Transformer(str(folder), processor_kwargs={"padding_side": "left"}),
        modules.Pooling(tiny.WIDTH, "lasttoken", include_prompt=include_prompt),
        modules.Normalize(),
    ]
    original = library.SentenceTransformer(modules=stages, prompts={"query": "Find: ", "document": ""})
    original.save(str(tmp_path / "saved"))
    texts, embedder = ["the cat", "a", "a longer text, too"], jf.Embedder(tmp_path / "saved")
    for name in ("query", "document"):
        tiny.assert_close(embedder.embed(texts, prompt_name=name), original.encode(texts, prompt_name=name), 1e-4)


def test_a_live_gpt_neox_has_another_name_for_its_head():
    original = tiny.build("gpt_neox")
    tiny.assert_close(jf.from_torch(original)(IDS).logits, tiny.torch_outputs(original, IDS)["logits"], 1e-4)
