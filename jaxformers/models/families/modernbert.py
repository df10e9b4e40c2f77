"""ModernBERT (Warner et al., 2024): rotary positions, local and global layers, and a gated feed-forward layer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.kernels.rotary import Rotary, plain_rates
from jaxformers.layers.specs import NormSpec, StackSpec
from jaxformers.models.architecture import (
    GLOBAL,
    LOCAL,
    Architecture,
    Draw,
    HeadSpec,
    first_layer_types,
    local_layers,
    usual_attention,
    usual_block,
    usual_feed_forward,
    usual_stack,
)
from jaxformers.models.config import ACTIVATION_NAMES, Config
from jaxformers.models.heads import LanguageHead, SequenceHead, SpanHead, TokenHead, Transform

_SWITCHES = {
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "decoder_bias": True,
}
_OWN = {
    **_SWITCHES,
    "layer_types": None,
    "global_attn_every_n_layers": 3,
    "local_attention": 128,
    "rope_parameters": None,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 10000.0,
    "classifier_activation": "gelu",
    "classifier_pooling": "cls",
    "initializer_cutoff_factor": 2.0,
}


def _own(config: Config) -> dict[str, Any]:
    own = _OWN | config.to_dict()
    for key in _SWITCHES:
        check_choice(key, own[key], (True, False))
    check_choice("classifier_activation", own["classifier_activation"], ACTIVATION_NAMES)
    check_choice("classifier_pooling", own["classifier_pooling"], ("cls", "mean"))
    return own


def _rotary_base(own: Mapping[str, Any], kind: str) -> float:
    """Under transformers 5's key, or else under transformers 4's."""
    by_kind = own["rope_parameters"] or {}
    if not isinstance(by_kind, dict) or not isinstance(rope := by_kind.get(kind) or {}, dict):
        raise InputError("rope_parameters must hold an object for each kind of layer.")
    check_choice("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",))
    older = own["global_rope_theta" if kind == GLOBAL else "local_rope_theta"]
    return check_number("rope_theta", rope.get("rope_theta", older), above=0)


def describe(config: Config) -> StackSpec:
    own, depth = _own(config), config.hidden_size // config.num_attention_heads
    every = check_integer("global_attn_every_n_layers", own["global_attn_every_n_layers"], 1)
    kinds = [LOCAL if is_local else GLOBAL for is_local in local_layers(config, lambda layer: layer % every > 0)]
    check_choice("head_dim", own.get("head_dim"), (None, depth))
    # local_attention counts both sides, without the token itself.
    windows = {GLOBAL: None, LOCAL: check_integer("local_attention", own["local_attention"], 0, 2**30) // 2 + 1}
    biases = {"bias": own["mlp_bias"], "out_bias": own["mlp_bias"]}
    shared = {
        "feed_forward": usual_feed_forward(config, gated=True, dropout=config.hidden_dropout, **biases),
        "norm": NormSpec(config.layer_norm_eps, bias=own["norm_bias"]),
        "attended_dropout": config.attention_dropout,
        "fed_dropout": 0.0,
    }
    blocks = []
    for layer, kind in enumerate(kinds):
        rotary, bias = Rotary.of(plain_rates(_rotary_base(own, kind), depth)), own["attention_bias"]
        attention = usual_attention(config, causal=False, window=windows[kind], rotary=rotary, bias=bias, out_bias=bias)
        # The first block reads what the embeddings' norm has just made.
        blocks.append(usual_block(config, attention, "pre", norms_mixer=layer > 0, **shared))
    return usual_stack(config, blocks, learned_positions=0, embedding_norm=True)


def _draw(config: Config, path: str) -> Draw:
    spread = config.initializer_range
    if path == "head.classifier.weight":
        spread = config.hidden_size**-0.5
    elif path.startswith("head.") or path.endswith(("out.weight", "down.weight")):
        spread /= math.sqrt(2 * config.num_hidden_layers)
    cutoff = _own(config)["initializer_cutoff_factor"]
    return Draw(spread, 3 if cutoff is None else check_number("initializer_cutoff_factor", cutoff, above=0))


def _head(task: str, build: Callable[[Config, dict[str, Any], Transform], nnx.Module], **names: str) -> HeadSpec:
    """Every head begins with the product and norm that were trained with the model."""

    def with_transform(config: Config) -> nnx.Module:
        own = _own(config)
        activation = ACTIVATION_NAMES[own["classifier_activation"]]
        return build(config, own, Transform(activation, True, own["classifier_bias"], own["norm_bias"]))

    names |= {"dense": "head.dense", "norm": "head.norm"}
    return HeadSpec(f"ModernBertFor{task}", with_transform, names, pretrained=("dense", "norm"))


MODERNBERT = Architecture(
    torch_class="ModernBertModel",
    prefix="model.",
    keys={
        "vocab_size": ("vocab_size", 50368),
        "hidden_size": ("hidden_size", 768),
        "num_hidden_layers": ("num_hidden_layers", 22),
        "num_attention_heads": ("num_attention_heads", 12),
        "intermediate_size": ("intermediate_size", 1152),
        "max_position_embeddings": ("max_position_embeddings", 8192),
        "hidden_act": ("hidden_activation", "gelu"),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "embedding_dropout": ("embedding_dropout", 0.0),
        "hidden_dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
        "span_dropout": ("classifier_dropout", 0.0),
        "pad_token_id": ("pad_token_id", 50283),
    },
    # Its position_embedding_type may say "absolute", but transformers does not read that key.
    other_keys=tuple(_OWN),
    fixed={"rope_scaling": None, "is_causal": False},
    tidy=first_layer_types,
    describe=describe,
    names={
        "words": "embeddings.tok_embeddings",
        "embedding_norm": "embeddings.norm",
        "blocks.{}.attention_norm": "layers.{}.attn_norm",
        "blocks.{}.attention.qkv": "layers.{}.attn.Wqkv",
        "blocks.{}.attention.out": "layers.{}.attn.Wo",
        "blocks.{}.feed_forward_norm": "layers.{}.mlp_norm",
        "blocks.{}.feed_forward.up": "layers.{}.mlp.Wi",
        "blocks.{}.feed_forward.down": "layers.{}.mlp.Wo",
        "norm": "final_norm",
    },
    draw=_draw,
    heads={
        "masked-lm": _head(
            "MaskedLM",
            lambda config, own, transform: LanguageHead(config, bias=own["decoder_bias"], transform=transform),
            decoder="decoder",
            bias="decoder.bias",
        ),
        "sequence-classification": _head(
            "SequenceClassification",
            lambda config, own, transform: SequenceHead(
                config, "mean" if own["classifier_pooling"] == "mean" else "first", transform=transform
            ),
            classifier="classifier",
        ),
        "token-classification": _head(
            "TokenClassification",
            lambda config, _, transform: TokenHead(config, transform=transform),
            classifier="classifier",
        ),
        "question-answering": _head(
            "QuestionAnswering",
            lambda config, _, transform: SpanHead(config, transform=transform),
            classifier="classifier",
        ),
    },
    leftovers=r".*rotary_emb\..*inv_freq",
)
