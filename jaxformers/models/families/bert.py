"""BERT (Devlin et al., 2018)."""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxformers.layers.blocks import Hidden, PostNormBlock, run_blocks
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm, Linear
from jaxformers.layers.tokens import Tokens
from jaxformers.models.architecture import Architecture, Backbone, HeadSpec, make_blocks
from jaxformers.models.config import ACTIVATION_NAMES, Config
from jaxformers.models.heads import LanguageHead, SequenceHead, SpanHead, TokenHead


class Bert(Backbone):
    causal = False

    def __init__(self, config: Config, *, has_pooler: bool = True) -> None:
        width = config.hidden_size
        self.words = Embedding(config.vocab_size, width)
        self.positions = Embedding(config.max_position_embeddings, width)
        self.segments = Embedding(config.type_vocab_size, width) if config.type_vocab_size else None
        self.norm = LayerNorm(width, config.layer_norm_eps)
        self.blocks = make_blocks(PostNormBlock, config, config.layer_norm_eps)
        self.pooler = Linear(width, width, "tanh") if has_pooler else None
        self.dropout = config.embedding_dropout

    def __call__(
        self, tokens: Tokens, past: Sequence[LayerCache] | None, context: Context
    ) -> tuple[Hidden, tuple[LayerCache, ...]]:
        x = self.embed_words(tokens, context) + self.positions(tokens.positions, context)
        if self.segments is not None:
            x += self.segments(jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types, context)
        x = context.dropout(self.norm(x, context), self.dropout)
        return run_blocks(self.blocks, x, tokens, past, context)


BERT = Architecture(
    torch_class="BertModel",
    prefix="bert.",
    keys={
        "vocab_size": ("vocab_size", 30522),
        "hidden_size": ("hidden_size", 768),
        "num_hidden_layers": ("num_hidden_layers", 12),
        "num_attention_heads": ("num_attention_heads", 12),
        "intermediate_size": ("intermediate_size", 3072),
        "max_position_embeddings": ("max_position_embeddings", 512),
        "type_vocab_size": ("type_vocab_size", 2),
        "hidden_act": ("hidden_act", "gelu"),
        "layer_norm_eps": ("layer_norm_eps", 1e-12),
        "embedding_dropout": ("hidden_dropout_prob", 0.1),
        "hidden_dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "classifier_dropout": ("classifier_dropout", None),
        "pad_token_id": ("pad_token_id", 0),
    },
    fixed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    },
    backbone=Bert,
    names={
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.qkv": (
            "encoder.layer.{}.attention.self.query",
            "encoder.layer.{}.attention.self.key",
            "encoder.layer.{}.attention.self.value",
        ),
        "blocks.{}.attention.out": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.feed_forward.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.feed_forward.down": "encoder.layer.{}.output.dense",
        "blocks.{}.feed_forward_norm": "encoder.layer.{}.output.LayerNorm",
        "pooler": "pooler.dense",
    },
    heads={
        "masked-lm": HeadSpec(
            "BertForMaskedLM",
            lambda config: LanguageHead(config, bias=True, transform=ACTIVATION_NAMES[config.hidden_act]),
            {
                "dense": "cls.predictions.transform.dense",
                "norm": "cls.predictions.transform.LayerNorm",
                "decoder": "cls.predictions.decoder",
                "bias": "cls.predictions.bias",
            },
        ),
        "sequence-classification": HeadSpec(
            "BertForSequenceClassification",
            lambda config: SequenceHead(config, "pooler"),
            {"classifier": "classifier"},
            needs_pooler=True,
        ),
        "token-classification": HeadSpec("BertForTokenClassification", TokenHead, {"classifier": "classifier"}),
        "question-answering": HeadSpec("BertForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    leftovers=r"embeddings\.(position|token_type)_ids|cls\.seq_relationship\.(weight|bias)",
)
