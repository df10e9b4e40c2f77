"""CTRL (Keskar et al., 2019)."""

import math

from jaxformers.layers.specs import NormSpec, StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    last_token_head,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import LanguageHead

_CONTROL_CODES = """
Alone Ask Ass Atheism Books Christianity Computing Confession Confessions Conspiracy Diet Event Explain
Extract Feminism Finance Fitness Funny Gaming Horror Human India Joke Joker Learned Legal Links Movies
Narcissus Netflix News Norman Notion Opinion Politics Pregnancy Questions Relationship Relationships Retail
Reviews Running Saving Scary Science Support Technologies Teenage Thoughts Tip Translation Weight Wikipedia
Writing multilingual
"""


def describe(config: Config) -> StackSpec:
    # transformers applies the config's epsilon to the final norm only.
    block = usual_block(config, usual_attention(config, causal=True), "pre", norm=NormSpec(1e-6))
    blocks = [block] * config.num_hidden_layers
    width, norm = config.hidden_size, NormSpec(config.layer_norm_eps)
    return usual_stack(
        config, blocks, norm=norm, word_scale=math.sqrt(width), learned_positions=0, sinusoid_steps=width / 2
    )


CTRL = Architecture(
    torch_class="CTRLModel",
    prefix="transformer.",
    keys={
        "vocab_size": ("vocab_size", 246534),
        "hidden_size": ("n_embd", 1280),
        "num_hidden_layers": ("n_layer", 48),
        "num_attention_heads": ("n_head", 16),
        "intermediate_size": ("dff", 8192),
        "max_position_embeddings": ("n_positions", 256),
        "layer_norm_eps": ("layer_norm_epsilon", 1e-6),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "hidden_dropout": ("resid_pdrop", 0.1),
    },
    fixed={"is_causal": True, "pruned_heads": {}},
    derive=lambda given: {"types_are_words": True},
    describe=describe,
    names={
        "words": "w",
        "blocks.{}.attention_norm": "h.{}.layernorm1",
        "blocks.{}.attention.qkv": (
            "h.{}.multi_head_attention.Wq",
            "h.{}.multi_head_attention.Wk",
            "h.{}.multi_head_attention.Wv",
        ),
        "blocks.{}.attention.out": "h.{}.multi_head_attention.dense",
        "blocks.{}.feed_forward_norm": "h.{}.layernorm2",
        "blocks.{}.feed_forward.up": "h.{}.ffn.0",
        "blocks.{}.feed_forward.down": "h.{}.ffn.2",
        "norm": "layernorm",
    },
    heads={
        "causal-lm": HeadSpec(
            "CTRLLMHeadModel",
            lambda config: LanguageHead(config, bias=True),
            {"decoder": "lm_head", "bias": "lm_head.bias"},
        ),
        "sequence-classification": last_token_head("CTRLForSequenceClassification", "classifier"),
    },
    leftovers=r"pos_encoding",
    control_codes=tuple(_CONTROL_CODES.split()),
)
