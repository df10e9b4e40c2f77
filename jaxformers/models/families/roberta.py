"""RoBERTa (Liu et al., 2019), XLM-RoBERTa and CamemBERT: BERT with shifted positions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import check_integer
from jaxformers.models.architecture import Architecture, Draw, HeadSpec
from jaxformers.models.config import Config
from jaxformers.models.families.bert import BERT, gelu_language_head
from jaxformers.models.heads import SequenceHead, SpanHead, TokenHead, Transform


def _positions_after_padding(given: Mapping[str, Any]) -> dict[str, int]:
    """The table's rows up to the pad id are never used for real tokens."""
    table = check_integer("max_position_embeddings", given.get("max_position_embeddings", 512), 2)
    return {"first_position": check_integer("pad_token_id", given.get("pad_token_id", 1), 0, table - 2) + 1}


def _draw(config: Config, path: str) -> Draw:
    padded = path in ("backbone.words.weight", "backbone.positions.weight")
    return Draw(config.initializer_range, zero_row=config.first_position - 1 if padded else None)


def like_roberta(torch_name: str, vocab_size: int) -> Architecture:
    return dataclasses.replace(
        BERT,
        torch_class=f"{torch_name}Model",
        prefix="roberta.",
        keys={**BERT.keys, "vocab_size": ("vocab_size", vocab_size), "pad_token_id": ("pad_token_id", 1)},
        derive=_positions_after_padding,
        defaults={"bos_token_id": 0, "eos_token_id": 2},
        heads={
            "masked-lm": HeadSpec(
                f"{torch_name}ForMaskedLM",
                gelu_language_head,
                {
                    "dense": "lm_head.dense",
                    "norm": "lm_head.layer_norm",
                    "decoder": "lm_head.decoder",
                    "bias": "lm_head.bias",
                },
            ),
            "sequence-classification": HeadSpec(
                f"{torch_name}ForSequenceClassification",
                lambda config: SequenceHead(config, "first", transform=Transform("tanh"), drops_input=True),
                {"dense": "classifier.dense", "classifier": "classifier.out_proj"},
            ),
            "token-classification": HeadSpec(
                f"{torch_name}ForTokenClassification", TokenHead, {"classifier": "classifier"}
            ),
            "question-answering": HeadSpec(f"{torch_name}ForQuestionAnswering", SpanHead, {"classifier": "qa_outputs"}),
        },
        leftovers=r"embeddings\.(position|token_type)_ids",
        draw=_draw,
        fits_turbo_npz=False,
    )


ROBERTA = like_roberta("Roberta", 50265)
XLM_ROBERTA = like_roberta("XLMRoberta", 30522)
CAMEMBERT = like_roberta("Camembert", 30522)
