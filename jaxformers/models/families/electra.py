"""ELECTRA (Clark et al., 2020): BERT with no pooler, whose embeddings may be narrow."""

import dataclasses

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import Architecture, HeadSpec
from jaxformers.models.config import Config
from jaxformers.models.families import bert
from jaxformers.models.heads import SequenceHead, SpanHead, TokenHead, Transform


def describe(config: Config) -> StackSpec:
    narrow = None if config.embedding_size == config.hidden_size else config.embedding_size
    return dataclasses.replace(bert.describe(config), narrow_width=narrow, pooler=False)


ELECTRA = Architecture(
    torch_class="ElectraModel",
    prefix="electra.",
    keys={
        **bert.BERT.keys,
        "embedding_size": ("embedding_size", 128),
        "hidden_size": ("hidden_size", 256),
        "num_attention_heads": ("num_attention_heads", 4),
        "intermediate_size": ("intermediate_size", 1024),
    },
    fixed=bert.BERT.fixed,
    describe=describe,
    names={**bert.BERT.names, "widening": "embeddings_project"},
    heads={
        "masked-lm": HeadSpec(
            "ElectraForMaskedLM",
            bert.gelu_language_head,
            {
                "dense": "generator_predictions.dense",
                "norm": "generator_predictions.LayerNorm",
                "decoder": "generator_lm_head",
                "bias": "generator_lm_head.bias",
            },
        ),
        "sequence-classification": HeadSpec(
            "ElectraForSequenceClassification",
            lambda config: SequenceHead(config, "first", transform=Transform("gelu"), drops_input=True),
            {"dense": "classifier.dense", "classifier": "classifier.out_proj"},
        ),
        "token-classification": HeadSpec("ElectraForTokenClassification", TokenHead, {"classifier": "classifier"}),
        "question-answering": HeadSpec("ElectraForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    # transformers passes over a stored projection between equal widths.
    leftovers=r"embeddings\.(position|token_type)_ids|(discriminator_predictions|embeddings_project)\..*",
)
