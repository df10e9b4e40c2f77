"""GTE (Zhang et al., 2024): like Nomic BERT, with more biases."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import check_number
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import HeadSpec, usual_attention, usual_block, usual_feed_forward, usual_stack
from jaxformers.models.config import Config
from jaxformers.models.families.bert import BERT, gelu_language_head
from jaxformers.models.families.nomic import NOMIC_BERT
from jaxformers.models.rotary_keys import ROTARY_KEYS, usual_rotary


def _describe(config: Config) -> StackSpec:
    attention = usual_attention(config, causal=False, rotary=usual_rotary(config))
    feed_forward = usual_feed_forward(config, gated=True, bias=False, dropout=config.hidden_dropout)
    block = usual_block(config, attention, "post", feed_forward=feed_forward)
    return usual_stack(config, [block] * config.num_hidden_layers, learned_positions=0)


def _from_new(given: Mapping[str, Any]) -> dict[str, Any]:
    """The first checkpoints have the type "new", and came with code of their own."""
    classes = [str(name).replace("New", "Gte", 1) for name in given.get("architectures") or ()]
    config = {"rope_theta": 10000.0, **given, "model_type": "gte", "architectures": classes}
    scaling = given.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("type") == "ntk" and scaling.get("mixed_b") is None:
        # It raises the base, and slows every channel by a root of the factor. Its length is the stretched one.
        factor, base = (
            check_number(key, value, above=0)
            for key, value in (("factor", scaling.get("factor")), ("rope_theta", config["rope_theta"]))
        )
        root = factor ** (2 * config.get("num_attention_heads", 12) / config.get("hidden_size", 768))
        config |= {
            "rope_scaling": None,
            "rope_parameters": {"rope_type": "linear", "factor": root, "rope_theta": base * factor},
        }
    return config


_CHANGED = {"vocab_size": 250048, "type_vocab_size": 1, "pad_token_id": 1, "head_dim": None}
GTE = dataclasses.replace(
    NOMIC_BERT,
    torch_class="GteModel",
    prefix="gte.",
    keys={
        **BERT.keys,
        **{key: (key, default) for key, default in _CHANGED.items()},
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
    },
    defaults={"rope_theta": 160000.0, "max_position_embeddings": 8192},
    other_keys=ROTARY_KEYS,
    fixed={
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "logn_attention_scale": False,
        "is_causal": False,
    },
    tidy=lambda given: given,
    derive=lambda given: {"ignores_types": given.get("type_vocab_size") == 0},
    part_of={"new": _from_new},
    describe=_describe,
    renames={
        r"^(gte\.)?new\.": "",
        r"encoder\.layer\.": "layers.",
        r"attention\.o_proj": "self_attn.o_proj",
        "attn_ln": "post_attention_layernorm",
        "mlp_ln": "post_mlp_layernorm",
        r"lm_head\.norm": "lm_head.layer_norm",
    },
    cuts={
        "attention.qkv_proj": tuple(f"self_attn.{part}_proj" for part in "qkv"),
        "up_gate_proj": ("up_proj", "gate_proj"),
    },
    heads={
        "masked-lm": HeadSpec(
            "GteForMaskedLM",
            gelu_language_head,
            {
                "dense": "lm_head.dense",
                "norm": "lm_head.layer_norm",
                "decoder": "lm_head.decoder",
                "bias": "lm_head.decoder.bias",
            },
        ),
        **{
            name: dataclasses.replace(head, torch_class=head.torch_class.replace("Bert", "Gte"))
            for name, head in BERT.heads.items()
            if name.endswith("classification")
        },
    },
)
