"""DeBERTa-v2 and v3 (He et al., 2021): BERT with disentangled attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxformers.errors import InputError, check_choice
from jaxformers.layers.specs import ConvolutionSpec, DistanceSpec, NormSpec, StackSpec
from jaxformers.models.architecture import HeadSpec, size, switch, usual_attention, usual_block, usual_stack
from jaxformers.models.config import ACTIVATION_NAMES, Config, checked_field
from jaxformers.models.families.bert import BERT, masked_language_head
from jaxformers.models.heads import LanguageHead, SequenceHead, SpanHead, TokenHead, Transform


def _listed(given: Any) -> list[str]:
    if not isinstance(given, str | list | None):
        raise InputError(f"pos_att_type and norm_rel_ebd take names, not {given!r}.")
    return [word.strip() for word in given.lower().split("|")] if isinstance(given, str) else given or []


def _activation(config: Config, key: str, default: str) -> str:
    return ACTIVATION_NAMES[checked_field("hidden_act", key, config.to_dict().get(key, default))]


def _distances(config: Config, terms: Sequence[str]) -> DistanceSpec:
    check_choice("share_att_key", switch(config, "share_att_key"), (True,))
    reach = max(size(config, "max_relative_positions", -1, least=-1), 0) or config.max_position_embeddings
    buckets = max(size(config, "position_buckets", -1, least=-1), 0)
    has_norm = "layer_norm" in _listed(config.to_dict().get("norm_rel_ebd"))
    return DistanceSpec(
        span=buckets or reach,
        reach=reach if buckets else None,
        from_queries="c2p" in terms,
        from_keys="p2c" in terms,
        norm=NormSpec(config.layer_norm_eps) if has_norm else None,
        dropout=config.hidden_dropout,
    )


def _describe(config: Config) -> StackSpec:
    given, depth = config.to_dict(), config.hidden_size // config.num_attention_heads
    for key, value in (("embedding_size", config.hidden_size), ("attention_head_size", depth)):
        check_choice(key, given.get(key, value), (value,))
    terms = [term for term in ("c2p", "p2c") if term in _listed(given.get("pos_att_type"))]
    distances = _distances(config, terms) if terms and switch(config, "relative_attention") else None
    attention = usual_attention(config, causal=False, scale=(depth * (1 + len(terms))) ** -0.5, distances=distances)
    blocks = [usual_block(config, attention, "post")] * config.num_hidden_layers
    if taps := size(config, "conv_kernel_size", 0, least=0, most=15):
        if taps % 2 == 0:
            raise InputError(f"conv_kernel_size={taps} must be odd.")
        convolution = ConvolutionSpec(taps=taps, activation=_activation(config, "conv_act", "tanh"))
        blocks[0] = dataclasses.replace(blocks[0], convolution=convolution)
    has_positions = switch(config, "position_biased_input", True)
    return usual_stack(config, blocks, learned_positions=config.max_position_embeddings * has_positions)


def _language_head(config: Config) -> LanguageHead:
    check_choice("legacy", switch(config, "legacy", True), (True,))
    return masked_language_head(config)


def _classifier(config: Config) -> SequenceHead:
    head = SequenceHead(config, "first", transform=Transform(_activation(config, "pooler_hidden_act", "gelu")))
    head.input_dropout = checked_field("dropout", "pooler_dropout", config.to_dict().get("pooler_dropout", 0.0))
    return head


_SIZES = {"vocab_size": 128100, "hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24}
_SIZES |= {"intermediate_size": 6144, "type_vocab_size": 0}
_KEYS = """
    relative_attention share_att_key max_relative_positions position_buckets norm_rel_ebd pos_att_type legacy
    position_biased_input conv_kernel_size conv_act pooler_hidden_act pooler_dropout embedding_size attention_head_size
"""
DEBERTA_V2 = dataclasses.replace(
    BERT,
    torch_class="DebertaV2Model",
    prefix="deberta.",
    keys={
        **BERT.keys,
        **{key: (key, default) for key, default in _SIZES.items()},
        "layer_norm_eps": ("layer_norm_eps", 1e-7),
        "classifier_dropout": ("cls_dropout", None),
    },
    other_keys=tuple(_KEYS.split()),
    fixed={"conv_groups": 1},
    derive=lambda given: {"ignores_types": not given.get("type_vocab_size")},
    describe=_describe,
    names={
        **BERT.names,
        "distances.table": "encoder.rel_embeddings",
        "distances.norm": "encoder.LayerNorm",
        "blocks.{}.attention.qkv": tuple(
            f"encoder.layer.{{}}.attention.self.{part}_proj" for part in ("query", "key", "value")
        ),
        "blocks.{}.convolution.filters": "encoder.conv.conv",
        "blocks.{}.convolution.norm": "encoder.conv.LayerNorm",
    },
    heads={
        "masked-lm": HeadSpec("DebertaV2ForMaskedLM", _language_head, BERT.heads["masked-lm"].names),
        "sequence-classification": HeadSpec(
            "DebertaV2ForSequenceClassification", _classifier, {"dense": "pooler.dense", "classifier": "classifier"}
        ),
        "token-classification": HeadSpec(
            "DebertaV2ForTokenClassification",
            lambda config: TokenHead(config, dropout=config.hidden_dropout),
            {"classifier": "classifier"},
        ),
        "question-answering": HeadSpec("DebertaV2ForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
    },
    leftovers=r"embeddings\.(position_ids|position_embeddings\..*|word_embeddings\._weight)|(lm|mask)_predictions\..*",
    fits_turbo_npz=False,
)
