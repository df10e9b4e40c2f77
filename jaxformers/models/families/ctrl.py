"""CTRL (Keskar et al., 2019)."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.layers.blocks import Hidden, PreNormBlock, run_blocks
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm
from jaxformers.layers.tokens import Tokens
from jaxformers.models.architecture import Architecture, Backbone, HeadSpec, make_blocks
from jaxformers.models.config import Config
from jaxformers.models.heads import LanguageHead, SequenceHead

# transformers applies the config's epsilon to the final norm only.
_BLOCK_EPSILON = 1e-6


def sinusoids(positions: Int[Array, "batch length"], width: int) -> Float[Array, "batch length width"]:
    """All sines, then all cosines. Computed, since weight decay would wear a stored table away."""
    rates = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = positions[..., None].astype(jnp.float32) * rates[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles[..., : width // 2])], -1)


class Ctrl(Backbone):
    causal = True
    pooler = None

    def __init__(self, config: Config) -> None:
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.blocks = make_blocks(PreNormBlock, config, _BLOCK_EPSILON)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.embedding_dropout

    def __call__(
        self, tokens: Tokens, past: Sequence[LayerCache] | None, context: Context
    ) -> tuple[Hidden, tuple[LayerCache, ...]]:
        x = self.embed_words(tokens, context)
        if tokens.types is not None:
            x += self.words(tokens.types, context)
        width = x.shape[-1]
        x = x * math.sqrt(width) + sinusoids(tokens.positions, width)
        x, present = run_blocks(self.blocks, context.dropout(x, self.dropout), tokens, past, context)
        return self.norm(x, context), present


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
    backbone=Ctrl,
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
        "sequence-classification": HeadSpec(
            "CTRLForSequenceClassification",
            lambda config: SequenceHead(config, "last"),
            {"classifier": "classifier"},
        ),
    },
    leftovers=r"pos_encoding",
)
