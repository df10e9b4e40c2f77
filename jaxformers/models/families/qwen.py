"""Qwen2, a Llama with biases on its queries, keys and values; and Qwen3, which normalises its queries and keys."""

import dataclasses

from jaxformers.errors import check_integer
from jaxformers.layers.specs import AttentionSpec, StackSpec
from jaxformers.models.architecture import first_layer_types, local_layers, switch
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, rms_norm, sliding_window

_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
}


def _stack(config: Config, attention: AttentionSpec) -> StackSpec:
    window = sliding_window(config) if switch(config, "use_sliding_window") else None
    first = check_integer("max_window_layers", config.to_dict().get("max_window_layers", 28), 0)
    windows = [window if is_local else None for is_local in local_layers(config, lambda layer: layer >= first)]
    return llama_stack(config, [llama_block(config, dataclasses.replace(attention, window=own)) for own in windows])


def _describe_qwen2(config: Config) -> StackSpec:
    return _stack(config, llama_attention(config, bias=True, out_bias=False))


def _describe_qwen3(config: Config) -> StackSpec:
    return _stack(config, llama_attention(config, switch(config, "attention_bias"), head_norm=rms_norm(config)))


QWEN2 = dataclasses.replace(like_llama("Qwen2", _describe_qwen2, _KEYS, **_DEFAULTS), tidy=first_layer_types)
QWEN3 = dataclasses.replace(
    like_llama("Qwen3", _describe_qwen3, (*_KEYS, "attention_bias"), head_dim=128, **_DEFAULTS), tidy=first_layer_types
)
