"""Nomic BERT (Nussbaum et al., 2024): BERT with rotary positions, a gated feed-forward layer and no biases."""

import dataclasses
from typing import Any

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import usual_attention, usual_block, usual_feed_forward, usual_stack
from jaxformers.models.config import Config, checked_field
from jaxformers.models.families.bert import BERT
from jaxformers.models.rotary_keys import ROTARY_KEYS, usual_rotary, usual_window

# The first checkpoints came with code of their own, whose keys were these.
_OLDER_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "resid_pdrop": "hidden_dropout_prob",
    "attn_pdrop": "attention_probs_dropout_prob",
    "max_trained_positions": "max_position_embeddings",
}
_OFF = """
    causal prenorm parallel_block use_rms_norm qkv_proj_bias mlp_fc1_bias mlp_fc2_bias rotary_emb_interleaved norm_mlp
    rotary_emb_scale_base rotary_head_dim moe_every_n_layers is_causal
"""


def _describe(config: Config) -> StackSpec:
    attention = usual_attention(config, causal=False, rotary=usual_rotary(config), bias=False, out_bias=False)
    block = usual_block(
        config, attention, "post", feed_forward=usual_feed_forward(config, gated=True, bias=False, out_bias=False)
    )
    return usual_stack(config, [block] * config.num_hidden_layers, learned_positions=0)


def _tidy(given: dict[str, Any]) -> dict[str, Any]:
    older = {key: given[old] for old, key in _OLDER_KEYS.items() if given.get(old) is not None}
    if (factor := given.get("rotary_scaling_factor")) and not given.get("rope_parameters"):
        older["rope_parameters"] = {"rope_type": "dynamic", "factor": factor}
    return {"rope_theta": 1000.0, "max_position_embeddings": 2048} | older | given


def _window(given: Any) -> dict[str, int]:
    stated = checked_field("max_position_embeddings", "n_positions", given.get("n_positions") or 1)
    return {"max_position_embeddings": max(stated, usual_window(given)["max_position_embeddings"])}


_HEADS = {name: head for name, head in BERT.heads.items() if name != "question-answering"}
_LANGUAGE = _HEADS["masked-lm"]
_HEADS["masked-lm"] = dataclasses.replace(
    _LANGUAGE, names={**_LANGUAGE.names, "norm": "cls.predictions.transform.layer_norm"}
)
_CHANGED = {"vocab_size": 30528, "hidden_act": "silu", "head_dim": None}
NOMIC_BERT = dataclasses.replace(
    BERT,
    torch_class="NomicBertModel",
    prefix="nomic_bert.",
    keys={
        **BERT.keys,
        **{key: (key, default) for key, default in _CHANGED.items()},
        **dict.fromkeys(("embedding_dropout", "hidden_dropout"), ("hidden_dropout_prob", 0.0)),
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
    },
    other_keys=(*ROTARY_KEYS, "n_positions"),
    fixed={"activation_function": "swiglu", "rotary_emb_fraction": 1.0, **dict.fromkeys(_OFF.split(), False)},
    tidy=_tidy,
    derive=_window,
    describe=_describe,
    names={
        **BERT.names,
        "blocks.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.out": "layers.{}.self_attn.o_proj",
        "blocks.{}.attention_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "blocks.{}.feed_forward.down": "layers.{}.mlp.down_proj",
        "blocks.{}.feed_forward_norm": "layers.{}.post_mlp_layernorm",
    },
    renames={
        r"^bert\.": "",
        r"encoder\.layers": "layers",
        "emb_ln": "embeddings.LayerNorm",
        r"attn\.out_proj": "self_attn.o_proj",
        "fc11": "up_proj",
        "fc12": "gate_proj",
        "fc2": "down_proj",
        "norm1": "post_attention_layernorm",
        "norm2": "post_mlp_layernorm",
    },
    cuts={"attn.Wqkv": tuple(f"self_attn.{part}_proj" for part in "qkv")},
    heads={name: dataclasses.replace(head, torch_class=f"Nomic{head.torch_class}") for name, head in _HEADS.items()},
    leftovers=r".*inv_freq|pooler\..*|embeddings\.(position|token_type)_ids",
    fits_turbo_npz=False,
)
