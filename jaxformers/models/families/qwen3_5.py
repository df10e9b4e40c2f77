"""Qwen3.5's text model: mostly Gated DeltaNet, with gated attention in every few layers."""

import dataclasses

from jaxformers.errors import InputError
from jaxformers.layers.specs import DeltaNetSpec, StackSpec
from jaxformers.models.architecture import (
    RECURRENT,
    TEXT_PREFIX,
    first_layer_types,
    local_layers,
    size,
    switch,
    text_part,
)
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, rms_norm
from jaxformers.models.rotary_keys import usual_rotary


def _describe(config: Config) -> StackSpec:
    # A text has one position for all of the three axes that mrope_section shares the channels among.
    norm, rotary = rms_norm(config, offset=1.0), usual_rotary(config, may_be_partial=True)
    attention = llama_attention(config, switch(config, "attention_bias"), rotary=rotary, head_norm=norm, gated=True)
    delta_net = DeltaNetSpec(
        heads=size(config, "linear_num_value_heads", 32, most=2**10),
        kv_heads=size(config, "linear_num_key_heads", 16, most=2**10),
        key_depth=size(config, "linear_key_head_dim", 128, most=2**10),
        value_depth=size(config, "linear_value_head_dim", 128, most=2**10),
        taps=size(config, "linear_conv_kernel_dim", 4, most=16),
        epsilon=config.layer_norm_eps,
    )
    if delta_net.heads % delta_net.kv_heads:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    every = size(config, "full_attention_interval", 4)
    recurrent = local_layers(config, lambda layer: (layer + 1) % every > 0, RECURRENT)
    return llama_stack(config, [llama_block(config, delta_net if one else attention, norm=norm) for one in recurrent])


_KEYS = """
    attention_bias layer_types full_attention_interval linear_num_value_heads linear_num_key_heads linear_key_head_dim
    linear_value_head_dim linear_conv_kernel_dim
"""
_LLAMA = like_llama(
    "Qwen3_5",
    _describe,
    tuple(_KEYS.split()),
    vocab_size=248320,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=32768,
    partial_rotary_factor=0.25,
    bos_token_id=None,
    eos_token_id=None,
)
_CLASSIFIER = "Qwen3_5TextForSequenceClassification"
_CLASSES = {
    "Qwen3_5Model": "Qwen3_5TextModel",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5ForSequenceClassification": _CLASSIFIER,
}
_OURS, _THEIRS = "blocks.{}.delta_net", "layers.{}.linear_attn"
QWEN3_5_TEXT = dataclasses.replace(
    _LLAMA,
    torch_class="Qwen3_5TextModel",
    fixed={**_LLAMA.fixed, "hidden_act": "silu"},
    tidy=first_layer_types,
    part_of={"qwen3_5": text_part("qwen3_5_text", _CLASSES)},
    names={
        **_LLAMA.names,
        f"{_OURS}.qkv": f"{_THEIRS}.in_proj_qkv",
        f"{_OURS}.gate": f"{_THEIRS}.in_proj_z",
        f"{_OURS}.rates": (f"{_THEIRS}.in_proj_b", f"{_THEIRS}.in_proj_a"),
        f"{_OURS}.out": f"{_THEIRS}.out_proj",
        f"{_OURS}.filters": f"{_THEIRS}.conv1d",
        f"{_OURS}.log_decay": f"{_THEIRS}.A_log",
        f"{_OURS}.decay_bias": f"{_THEIRS}.dt_bias",
        f"{_OURS}.head_scale": f"{_THEIRS}.norm.weight",
    },
    renames=TEXT_PREFIX,
    heads={
        "causal-lm": _LLAMA.heads["causal-lm"],
        "sequence-classification": dataclasses.replace(
            _LLAMA.heads["sequence-classification"], torch_class=_CLASSIFIER
        ),
    },
    leftovers=r".*rotary_emb\.inv_freq|(mtp|visual)\..*",
)
