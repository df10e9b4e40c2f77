"""GPT-NeoX (Black et al., 2022) and Pythia: parallel blocks, and rotary positions in a part of each head."""

from collections.abc import Mapping
from typing import Any

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    last_token_head,
    plain_language_head,
    switch,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import SpanHead, TokenHead
from jaxformers.models.rotary_keys import ROTARY_KEYS, longest_row, read_rotary, rotary_settings


def _rotary(given: Mapping[str, Any]) -> dict[str, Any]:
    return rotary_settings(given, given.get("rotary_emb_base", 10000.0), given.get("rotary_pct", 0.25))


def describe(config: Config) -> StackSpec:
    rotary = read_rotary(_rotary(config.to_dict()), config.hidden_size // config.num_attention_heads)
    bias = switch(config, "attention_bias", True)
    attention = usual_attention(config, causal=True, rotary=rotary, bias=bias, out_bias=bias)
    block = usual_block(config, attention, "pre", parallel=switch(config, "use_parallel_residual", True))
    return usual_stack(config, [block] * config.num_hidden_layers, learned_positions=0)


GPT_NEOX = Architecture(
    torch_class="GPTNeoXModel",
    prefix="gpt_neox.",
    keys={
        "vocab_size": ("vocab_size", 50432),
        "hidden_size": ("hidden_size", 6144),
        "num_hidden_layers": ("num_hidden_layers", 44),
        "num_attention_heads": ("num_attention_heads", 64),
        "intermediate_size": ("intermediate_size", 24576),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "hidden_act": ("hidden_act", "gelu"),
        "layer_norm_eps": ("layer_norm_eps", 1e-5),
        "embedding_dropout": ("hidden_dropout", 0.0),
        "hidden_dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.1),
        "tie_word_embeddings": ("tie_word_embeddings", False),
    },
    other_keys=(*ROTARY_KEYS[:2], "rotary_emb_base", "rotary_pct", "attention_bias", "use_parallel_residual"),
    fixed={"is_causal": True, "head_dim": None, "per_layer_config": None},
    defaults={"bos_token_id": 0, "eos_token_id": 2, "max_position_embeddings": 2048},
    derive=lambda given: {"max_position_embeddings": longest_row(_rotary(given), given["max_position_embeddings"])},
    describe=describe,
    names={
        "words": "embed_in",
        "blocks.{}.attention_norm": "layers.{}.input_layernorm",
        "blocks.{}.attention.qkv": "layers.{}.attention.query_key_value",
        "blocks.{}.attention.out": "layers.{}.attention.dense",
        "blocks.{}.feed_forward_norm": "layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward.up": "layers.{}.mlp.dense_h_to_4h",
        "blocks.{}.feed_forward.down": "layers.{}.mlp.dense_4h_to_h",
        "norm": "final_layer_norm",
    },
    aliases={"lm_head": "embed_out"},
    qkv_by_head=True,
    heads={
        "causal-lm": plain_language_head("GPTNeoXForCausalLM", "embed_out"),
        "sequence-classification": last_token_head("GPTNeoXForSequenceClassification"),
        "token-classification": HeadSpec("GPTNeoXForTokenClassification", TokenHead, {"classifier": "classifier"}),
        "question-answering": HeadSpec("GPTNeoXForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    leftovers=r"layers\.\d+\.attention\.(masked_)?bias|.*rotary_emb\.inv_freq",
)
