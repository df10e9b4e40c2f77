"""BERT (Devlin et al., 2018)."""

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import ACTIVATION_NAMES, Config
from jaxformers.models.heads import LanguageHead, SequenceHead, SpanHead, TokenHead, Transform


def describe(config: Config) -> StackSpec:
    block = usual_block(config, usual_attention(config, causal=False), "post")
    return usual_stack(config, [block] * config.num_hidden_layers, pooler=True)


def masked_language_head(config: Config) -> LanguageHead:
    return LanguageHead(config, bias=True, transform=Transform(ACTIVATION_NAMES[config.hidden_act], norm=True))


def gelu_language_head(config: Config) -> LanguageHead:
    """For the relatives whose head does not follow hidden_act."""
    return LanguageHead(config, bias=True, transform=Transform("gelu", norm=True))


BERT: Architecture = Architecture(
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
    describe=describe,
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
            masked_language_head,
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
    fits_turbo_npz=True,
)
