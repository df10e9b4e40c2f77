"""DistilBERT (Sanh et al., 2019): BERT without segments or a pooler, under other names."""

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.families.bert import masked_language_head
from jaxformers.models.heads import SequenceHead, SpanHead, TokenHead, Transform


def describe(config: Config) -> StackSpec:
    # Unlike BERT, it drops only the feed-forward layer's output.
    block = usual_block(config, usual_attention(config, causal=False), "post", attended_dropout=0.0)
    return usual_stack(config, [block] * config.num_hidden_layers)


DISTILBERT = Architecture(
    torch_class="DistilBertModel",
    prefix="distilbert.",
    keys={
        "vocab_size": ("vocab_size", 30522),
        "hidden_size": ("dim", 768),
        "num_hidden_layers": ("n_layers", 6),
        "num_attention_heads": ("n_heads", 12),
        "intermediate_size": ("hidden_dim", 3072),
        "max_position_embeddings": ("max_position_embeddings", 512),
        "hidden_act": ("activation", "gelu"),
        "embedding_dropout": ("dropout", 0.1),
        "hidden_dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "classifier_dropout": ("seq_classif_dropout", 0.2),
        "span_dropout": ("qa_dropout", 0.1),
        "pad_token_id": ("pad_token_id", 0),
    },
    fixed={"is_causal": False, "pruned_heads": {}},
    describe=describe,
    names={
        "words": "embeddings.word_embeddings",
        # With sinusoidal_pos_embds, the table is stored here all the same.
        "positions": "embeddings.position_embeddings",
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.qkv": (
            "transformer.layer.{}.attention.q_lin",
            "transformer.layer.{}.attention.k_lin",
            "transformer.layer.{}.attention.v_lin",
        ),
        "blocks.{}.attention.out": "transformer.layer.{}.attention.out_lin",
        "blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "blocks.{}.feed_forward.up": "transformer.layer.{}.ffn.lin1",
        "blocks.{}.feed_forward.down": "transformer.layer.{}.ffn.lin2",
        "blocks.{}.feed_forward_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads={
        "masked-lm": HeadSpec(
            "DistilBertForMaskedLM",
            masked_language_head,
            {
                "dense": "vocab_transform",
                "norm": "vocab_layer_norm",
                "decoder": "vocab_projector",
                "bias": "vocab_projector.bias",
            },
        ),
        "sequence-classification": HeadSpec(
            "DistilBertForSequenceClassification",
            lambda config: SequenceHead(config, "first", transform=Transform("relu")),
            {"dense": "pre_classifier", "classifier": "classifier"},
        ),
        "token-classification": HeadSpec(
            "DistilBertForTokenClassification",
            lambda config: TokenHead(config, dropout=config.hidden_dropout),
            {"classifier": "classifier"},
        ),
        "question-answering": HeadSpec("DistilBertForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    leftovers=r"embeddings\.position_ids",
)
