"""SmolLM3 (Bakouch et al., 2025): a Llama in which some layers have no positions."""

import dataclasses

from jaxformers.errors import InputError
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import first_layer_types, local_layers, size, switch
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, sliding_window


def _describe(config: Config) -> StackSpec:
    layers, every = config.num_hidden_layers, size(config, "no_rope_layer_interval", 4)
    # Despite its name, it has a 1 for each layer that does turn its queries and keys.
    turns = config.to_dict().get("no_rope_layers") or [(layer + 1) % every for layer in range(layers)]
    if not isinstance(turns, list) or len(turns) < layers:
        raise InputError(f"no_rope_layers must give 0 or 1 for each of the {layers} layers.")
    window, may_slide = sliding_window(config, None), switch(config, "use_sliding_window")
    usual, blocks = llama_attention(config, switch(config, "attention_bias")), []
    for layer, is_local in enumerate(local_layers(config, lambda layer: may_slide and not turns[layer])):
        attention = dataclasses.replace(
            usual, rotary=usual.rotary if turns[layer] else None, window=window if is_local else None
        )
        blocks.append(llama_block(config, attention, bias=switch(config, "mlp_bias")))
    return llama_stack(config, blocks)


_KEYS = "attention_bias mlp_bias no_rope_layers no_rope_layer_interval use_sliding_window sliding_window layer_types"
_LLAMA = like_llama(
    "SmolLM3",
    _describe,
    tuple(_KEYS.split()),
    vocab_size=128256,
    hidden_size=2048,
    num_hidden_layers=36,
    num_attention_heads=16,
    num_key_value_heads=4,
    max_position_embeddings=32768,
    tie_word_embeddings=True,
    rope_theta=2e6,
    bos_token_id=128000,
    eos_token_id=128001,
    pad_token_id=128004,
)
SMOLLM3 = dataclasses.replace(_LLAMA, tidy=first_layer_types)
