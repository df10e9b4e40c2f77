"""Granite (IBM, 2024): a Llama with four multipliers. Granite 4's models of attention alone have another type."""

import dataclasses
from typing import Any

from jaxformers.errors import InputError, check_choice
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import GLOBAL, HeadSpec, first_layer_types, positive, switch
from jaxformers.models.config import Config
from jaxformers.models.heads import LanguageHead
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack

_KEYS = ("attention_bias", "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def _stack(config: Config, feed_forward_bias: bool, **changes: Any) -> StackSpec:
    scale, branch_scale = (positive(config, f"{part}_multiplier", 1) for part in ("attention", "residual"))
    attention = llama_attention(config, switch(config, "attention_bias"), scale=scale, **changes)
    block = llama_block(config, attention, bias=feed_forward_bias, branch_scale=branch_scale)
    blocks = [block] * config.num_hidden_layers
    return llama_stack(config, blocks, word_scale=positive(config, "embedding_multiplier", 1))


def _describe_hybrid(config: Config) -> StackSpec:
    given = config.to_dict()
    check_choice("num_local_experts", given.get("num_local_experts", 8), (0,))
    if not set(given.get("layer_types") or ["mamba"]) <= {"attention", GLOBAL}:
        raise InputError("layer_types has Mamba layers, which are not supported. Only attention is implemented.")
    if given.get("position_embedding_type") == "rope":
        return _stack(config, feed_forward_bias=False)
    return _stack(config, feed_forward_bias=False, rotary=None)


def _heads(torch_class: str) -> dict[str, HeadSpec]:
    def build(config: Config) -> LanguageHead:
        return LanguageHead(config, bias=False, scale=1 / positive(config, "logits_scaling", 1))

    return {"causal-lm": HeadSpec(torch_class, build, {"decoder": "lm_head"})}


GRANITE = dataclasses.replace(
    like_llama("Granite", lambda config: _stack(config, switch(config, "mlp_bias")), (*_KEYS, "mlp_bias")),
    heads=_heads("GraniteForCausalLM"),
)
GRANITE_HYBRID = dataclasses.replace(
    like_llama(
        "GraniteMoeHybrid", _describe_hybrid, (*_KEYS, "num_local_experts", "layer_types", "position_embedding_type")
    ),
    keys={**GRANITE.keys, "intermediate_size": ("shared_intermediate_size", 1024)},
    tidy=first_layer_types,
    names={
        **GRANITE.names,
        "blocks.{}.feed_forward.up": "layers.{}.shared_mlp.input_linear",
        "blocks.{}.feed_forward.down": "layers.{}.shared_mlp.output_linear",
    },
    heads=_heads("GraniteMoeHybridForCausalLM"),
)
