"""Qwen3 with a mixture of experts (Yang et al., 2025)."""

import dataclasses
from typing import Any

from jaxformers.errors import InputError
from jaxformers.layers.specs import ExpertsSpec, StackSpec
from jaxformers.models.architecture import size, switch
from jaxformers.models.config import ACTIVATION_NAMES, Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, rms_norm, sliding_window


def _describe(config: Config) -> StackSpec:
    window = sliding_window(config) if switch(config, "use_sliding_window") else None
    attention = llama_attention(config, switch(config, "attention_bias"), head_norm=rms_norm(config), window=window)
    count = size(config, "num_experts", 128, most=2**12)
    experts = ExpertsSpec(
        count=count,
        active=size(config, "num_experts_per_tok", 8, most=count),
        inner=size(config, "moe_intermediate_size", 768),
        activation=ACTIVATION_NAMES[config.hidden_act],
        renormalizes=switch(config, "norm_topk_prob"),
    )
    every, plain = size(config, "decoder_sparse_step", 1), config.to_dict().get("mlp_only_layers") or []
    if not isinstance(plain, list):
        raise InputError("mlp_only_layers must be a list of layers' numbers.")
    dense, sparse = llama_block(config, attention), llama_block(config, attention, feed_forward=experts)
    layers = range(config.num_hidden_layers)
    return llama_stack(config, [dense if layer in plain or (layer + 1) % every else sparse for layer in layers])


def _tidy(given: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes the number of experts under another key, and reads both."""
    return {"num_experts": given.pop("num_local_experts")} | given if "num_local_experts" in given else given


_KEYS = """
    attention_bias use_sliding_window sliding_window num_experts num_local_experts num_experts_per_tok
    moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers
"""
_LLAMA = like_llama(
    "Qwen3Moe",
    _describe,
    tuple(_KEYS.split()),
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_key_value_heads=4,
    max_position_embeddings=32768,
    bos_token_id=None,
    eos_token_id=None,
)
_EXPERT = "layers.{}.mlp.experts.{}"
QWEN3_MOE = dataclasses.replace(
    _LLAMA,
    tidy=_tidy,
    names={
        **_LLAMA.names,
        "blocks.{}.feed_forward.router": "layers.{}.mlp.gate",
        "blocks.{}.feed_forward.up, experts": (f"{_EXPERT}.gate_proj", f"{_EXPERT}.up_proj"),
        "blocks.{}.feed_forward.down, experts": f"{_EXPERT}.down_proj",
    },
    cuts={
        "experts.gate_up_proj": ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
        "experts.down_proj": ("experts.{}.down_proj.weight",),
    },
)
