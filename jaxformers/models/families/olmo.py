"""OLMo 2 (OLMo Team, 2024): a Llama that normalises what each branch gives, and not what it reads."""

import dataclasses

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import switch
from jaxformers.models.config import Config
from jaxformers.models.like_llama import like_llama, llama_attention, llama_block, llama_stack, rms_norm


def _describe(config: Config) -> StackSpec:
    bias = switch(config, "attention_bias")
    attention = llama_attention(config, bias, head_norm=rms_norm(config), norms_across_heads=True)
    return llama_stack(config, [llama_block(config, attention, "branch")] * config.num_hidden_layers)


_IDS = {"pad_token_id": 1, "bos_token_id": None, "eos_token_id": 50279}
_LLAMA = like_llama("Olmo2", _describe, ("attention_bias",), vocab_size=50304, rms_norm_eps=1e-5, **_IDS)
OLMO2 = dataclasses.replace(
    _LLAMA,
    names={
        **_LLAMA.names,
        "blocks.{}.attention_out_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward_out_norm": "layers.{}.post_feedforward_layernorm",
    },
    heads={name: _LLAMA.heads[name] for name in ("causal-lm", "sequence-classification")},
)
