"""Llama (Touvron et al., 2023), and Mistral, which adds a sliding window. SmolLM2 and TinyLlama are Llamas."""

import dataclasses

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import switch
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, sliding_window


def _describe_llama(config: Config) -> StackSpec:
    attention = llama_attention(config, switch(config, "attention_bias"))
    block = llama_block(config, attention, bias=switch(config, "mlp_bias"))
    return llama_stack(config, [block] * config.num_hidden_layers)


def _describe_mistral(config: Config) -> StackSpec:
    block = llama_block(config, llama_attention(config, window=sliding_window(config)))
    return llama_stack(config, [block] * config.num_hidden_layers)


LLAMA = like_llama("Llama", _describe_llama, ("attention_bias", "mlp_bias"))
_MISTRAL_SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = dataclasses.replace(
    like_llama("Mistral", _describe_mistral, ("sliding_window",), **_MISTRAL_SIZES),
    fixed={**LLAMA.fixed, "layer_types": None},  # With these, transformers takes it for another family.
)
