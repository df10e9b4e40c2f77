"""ALBERT (Lan et al., 2019): narrow embeddings, and groups of blocks that each serve several layers."""

import dataclasses

from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    HeadSpec,
    size,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.families.bert import BERT, masked_language_head

_LAYER = "encoder.albert_layer_groups.{}.albert_layers.{}"


def _count(config: Config, key: str) -> int:
    return size(config, key, 1, most=512)


def describe(config: Config) -> StackSpec:
    layers = config.num_hidden_layers
    groups, inner = _count(config, "num_hidden_groups"), _count(config, "inner_group_num")
    schedule = [int(layer / (layers / groups)) * inner + index for layer in range(layers) for index in range(inner)]
    block = usual_block(config, usual_attention(config, causal=False), "post", fed_dropout=0.0)
    blocks = [block] * (groups * inner)
    return usual_stack(config, blocks, schedule=tuple(schedule), narrow_width=config.embedding_size, pooler=True)


ALBERT = Architecture(
    torch_class="AlbertModel",
    prefix="albert.",
    keys={
        **BERT.keys,
        "vocab_size": ("vocab_size", 30000),
        "embedding_size": ("embedding_size", 128),
        "hidden_size": ("hidden_size", 4096),
        "num_attention_heads": ("num_attention_heads", 64),
        "intermediate_size": ("intermediate_size", 16384),
        "hidden_act": ("hidden_act", "gelu_new"),
        "embedding_dropout": ("hidden_dropout_prob", 0.0),
        "hidden_dropout": ("hidden_dropout_prob", 0.0),
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
        "classifier_dropout": ("classifier_dropout_prob", 0.1),
    },
    other_keys=("num_hidden_groups", "inner_group_num"),
    fixed={"position_embedding_type": "absolute", "is_causal": False, "pruned_heads": {}},
    describe=describe,
    names={
        **{name: BERT.names[name] for name in ("words", "positions", "segments", "norm")},
        "widening": "encoder.embedding_hidden_mapping_in",
        "blocks.{}.attention.qkv": tuple(f"{_LAYER}.attention.{part}" for part in ("query", "key", "value")),
        "blocks.{}.attention.out": f"{_LAYER}.attention.dense",
        "blocks.{}.attention_norm": f"{_LAYER}.attention.LayerNorm",
        "blocks.{}.feed_forward.up": f"{_LAYER}.ffn",
        "blocks.{}.feed_forward.down": f"{_LAYER}.ffn_output",
        "blocks.{}.feed_forward_norm": f"{_LAYER}.full_layer_layer_norm",
        "pooler": "pooler",
    },
    layer_numbers=lambda config, block: divmod(block, _count(config, "inner_group_num")),
    heads={
        "masked-lm": HeadSpec(
            "AlbertForMaskedLM",
            masked_language_head,
            {
                "dense": "predictions.dense",
                "norm": "predictions.LayerNorm",
                "decoder": "predictions.decoder",
                "bias": "predictions.bias",
            },
        ),
        **{
            name: dataclasses.replace(head, torch_class=head.torch_class.replace("Bert", "Albert"))
            for name, head in BERT.heads.items()
            if name != "masked-lm"
        },
    },
    leftovers=r"embeddings\.(position|token_type)_ids|sop_classifier\.classifier\.(weight|bias)",
)
