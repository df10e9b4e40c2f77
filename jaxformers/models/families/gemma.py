"""Gemma 3 (Gemma Team, 2025): norms around each branch, and local and global layers. EmbeddingGemma looks both ways."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    GLOBAL,
    LOCAL,
    TEXT_PREFIX,
    HeadSpec,
    first_layer_types,
    local_layers,
    positive,
    size,
    switch,
    text_part,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import LanguageHead
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, rms_norm
from jaxformers.models.rotary_keys import longest_row, read_rotary, settings_by_kind


def _rotary(given: Mapping[str, Any], kind: str) -> dict[str, Any]:
    if kind == LOCAL:
        return settings_by_kind(given, kind, given.get("rope_local_base_freq", 1e4))
    return settings_by_kind(given, kind, given.get("rope_theta", 1e6), given.get("rope_scaling"))


def _is_two_sided(config: Config) -> bool:
    return bool(config.to_dict().get("use_bidirectional_attention"))


def _describe(config: Config) -> StackSpec:
    norm, causal, window = rms_norm(config, offset=1.0), not _is_two_sided(config), size(config, "sliding_window", 4096)
    shared = {"causal": causal, "head_norm": norm, "scale": positive(config, "query_pre_attn_scalar", 256) ** -0.5}
    blocks = {}
    for kind, reach in ((GLOBAL, None), (LOCAL, window if causal else window // 2 + 1)):
        rotary = read_rotary(_rotary(config.to_dict(), kind), config.head_dim or 0)
        attention = llama_attention(config, switch(config, "attention_bias"), rotary=rotary, window=reach, **shared)
        blocks[kind == LOCAL] = llama_block(config, attention, "around", norm=norm)
    every = size(config, "sliding_window_pattern", 6)
    layers = [blocks[is_local] for is_local in local_layers(config, lambda layer: (layer + 1) % every > 0)]
    return llama_stack(config, layers, word_scale=config.hidden_size**0.5, rounds_word_scale=True, scales_embeds=False)


def _language_head(config: Config) -> LanguageHead:
    if _is_two_sided(config):
        raise InputError("With use_bidirectional_attention, a token sees what follows it, so it has no causal head.")
    is_capped = config.to_dict().get("final_logit_softcapping") is not None
    return LanguageHead(config, bias=False, cap=positive(config, "final_logit_softcapping", 1) if is_capped else None)


_OWN = "attention_bias query_pre_attn_scalar sliding_window sliding_window_pattern layer_types rope_local_base_freq"
_SIZES = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
_SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "tie_word_embeddings": True}
_KEYS = (*_OWN.split(), "final_logit_softcapping", "use_bidirectional_attention")
_LLAMA = like_llama("Gemma3Text", _describe, _KEYS, **_SIZES)
_CLASSES = {
    "Gemma3Model": "Gemma3TextModel",
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "Gemma3ForSequenceClassification": "Gemma3TextForSequenceClassification",
}
GEMMA3_TEXT = dataclasses.replace(
    _LLAMA,
    keys={**_LLAMA.keys, "hidden_act": ("hidden_activation", "gelu_pytorch_tanh")},
    fixed={**_LLAMA.fixed, "attn_logit_softcapping": None},
    tidy=first_layer_types,
    derive=lambda given: {
        "max_position_embeddings": longest_row(_rotary(given, GLOBAL), given["max_position_embeddings"])
    },
    part_of={"gemma3": text_part("gemma3_text", _CLASSES)},
    names={
        **_LLAMA.names,
        "blocks.{}.attention_out_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward_norm": "layers.{}.pre_feedforward_layernorm",
        "blocks.{}.feed_forward_out_norm": "layers.{}.post_feedforward_layernorm",
    },
    renames=TEXT_PREFIX,
    heads={
        "causal-lm": HeadSpec("Gemma3ForCausalLM", _language_head, {"decoder": "lm_head"}),
        "sequence-classification": _LLAMA.heads["sequence-classification"],
    },
    leftovers=r".*rotary_emb.*inv_freq|(vision_tower|multi_modal_projector)\..*",
    overflows_float16=True,
)
