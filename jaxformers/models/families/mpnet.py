"""MPNet (Song et al., 2020): RoBERTa with no segments, and a relative position bias that all layers share."""

import dataclasses

from jaxformers.layers.specs import RelativeBiasSpec, StackSpec
from jaxformers.models.config import Config
from jaxformers.models.families import bert
from jaxformers.models.families.roberta import like_roberta

_ROBERTA = like_roberta("MPNet", 30527)


def describe(config: Config) -> StackSpec:
    return dataclasses.replace(bert.describe(config), relative_bias=RelativeBiasSpec(buckets=32, reach=128))


MPNET = dataclasses.replace(
    _ROBERTA,
    prefix="mpnet.",
    keys={name: key for name, key in _ROBERTA.keys.items() if name not in ("type_vocab_size", "classifier_dropout")},
    # Whatever the config says, transformers sorts distances into 32 buckets and takes 1 for the pad id.
    fixed={"relative_attention_num_buckets": 32, "is_causal": False, "pruned_heads": {}},
    derive=lambda given: _ROBERTA.derive({**given, "pad_token_id": 1}),
    describe=describe,
    names={
        **_ROBERTA.names,
        "relative_bias": "encoder.relative_attention_bias",
        "blocks.{}.attention.qkv": tuple(f"encoder.layer.{{}}.attention.attn.{part}" for part in "qkv"),
        "blocks.{}.attention.out": "encoder.layer.{}.attention.attn.o",
        "blocks.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
    },
)
