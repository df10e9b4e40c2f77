"""Phi-3 (Abdin et al., 2024) and Phi-4: a Llama that stores its products joined, and may have LongRoPE."""

import dataclasses
from typing import Any

from jaxformers.layers.specs import StackSpec
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, sliding_window
from jaxformers.models.rotary_keys import usual_rotary


def _describe(config: Config) -> StackSpec:
    attention = llama_attention(
        config, rotary=usual_rotary(config, may_be_partial=True), window=sliding_window(config, None)
    )
    return llama_stack(config, [llama_block(config, attention)] * config.num_hidden_layers)


def _tidy(given: dict[str, Any]) -> dict[str, Any]:
    """The first checkpoints had two other names for LongRoPE."""
    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = given.get(key)
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        return given | {key: rope | {"rope_type": "longrope"}}
    return given


_LLAMA = like_llama(
    "Phi3",
    _describe,
    ("sliding_window",),
    vocab_size=32064,
    hidden_size=3072,
    intermediate_size=8192,
    max_position_embeddings=4096,
    original_max_position_embeddings=4096,
    rms_norm_eps=1e-5,
    eos_token_id=32000,
    pad_token_id=32000,
)
PHI3 = dataclasses.replace(
    _LLAMA,
    keys={**_LLAMA.keys, "hidden_dropout": ("resid_pdrop", 0.0)},
    tidy=_tidy,
    names={
        **_LLAMA.names,
        "blocks.{}.attention.qkv": "layers.{}.self_attn.qkv_proj",
        "blocks.{}.feed_forward.up": "layers.{}.mlp.gate_up_proj",
    },
)
