"""T5 (Raffel et al., 2020), which covers version 1.1 and Flan-T5, and mT5."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxformers.errors import InputError, check_choice
from jaxformers.layers.specs import NormSpec, RelativeBiasSpec, StackSpec
from jaxformers.models.architecture import (
    Architecture,
    Decoder,
    Draw,
    HeadSpec,
    Names,
    encoder_head,
    size,
    switch,
    usual_attention,
    usual_block,
    usual_feed_forward,
    usual_stack,
)
from jaxformers.models.config import Config, checked_field
from jaxformers.models.heads import LanguageHead

# Relative positions set no limit of their own.
_LONGEST = 16384


def _stack(config: Config, layers: int, decodes: bool) -> StackSpec:
    buckets = size(config, "relative_attention_num_buckets", 32, least=4, most=2**12)
    reach = size(config, "relative_attention_max_distance", 128, least=buckets // 2 + 1, most=_LONGEST)
    attention = usual_attention(config, scale=1.0, causal=False, bias=False, out_bias=False)
    gated = switch(config, "is_gated_act")
    block = usual_block(
        config,
        dataclasses.replace(attention, causal=decodes),
        "pre",
        cross=attention if decodes else None,
        feed_forward=usual_feed_forward(config, gated=gated, bias=False, out_bias=False, dropout=config.hidden_dropout),
        norm=NormSpec(config.layer_norm_eps, rms=True, bias=False),
    )
    bias, dropout = RelativeBiasSpec(buckets, reach), config.hidden_dropout
    return usual_stack(config, [block] * layers, learned_positions=0, relative_bias=bias, last_dropout=dropout)


def _describe_decoder(config: Config) -> StackSpec:
    layers = config.to_dict().get("num_decoder_layers") or config.num_hidden_layers
    return _stack(config, checked_field("num_hidden_layers", "num_decoder_layers", layers), decodes=True)


def _tidy(given: dict[str, Any]) -> dict[str, Any]:
    """Spell out the keys that transformers derives, unless the config has them."""
    kind = given["feed_forward_proj"]
    if not isinstance(kind, str):
        raise InputError(f"feed_forward_proj={kind!r} is not supported. Give a name such as 'relu' or 'gated-gelu'.")
    derived = {
        "dense_act_fn": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "is_gated_act": kind.startswith("gated-"),
        "scale_decoder_outputs": given.get("tie_word_embeddings") is not False,
    }
    check_choice("scale_decoder_outputs", (derived | given)["scale_decoder_outputs"], (True, False))
    return derived | given


def _draw(config: Config, path: str) -> Draw:
    """The queries start small, in place of the scale that attention lacks."""
    width, heads, depth = config.hidden_size, config.num_attention_heads, config.head_dim or 0
    query = width * depth
    fans: Mapping[str, Any] = {
        "words": 1,
        "decoder": 1,
        "qkv": np.tile(np.repeat([query, width, width], depth), heads)[:, None],
        "q": query,
        "out": heads * depth,
        "down": config.intermediate_size,
    }
    return Draw(config.initializer_range / np.sqrt(fans.get(path.split(".")[-2], width)))


def _names(side: str, feed_forward: int) -> Names:
    own, cross, fed = (f"{side}.block.{{}}.layer.{index}" for index in (0, 1, feed_forward))
    return {
        "words": "shared",
        "relative_bias": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "blocks.{}.attention_norm": f"{own}.layer_norm",
        "blocks.{}.attention.qkv": tuple(f"{own}.SelfAttention.{part}" for part in "qkv"),
        "blocks.{}.attention.out": f"{own}.SelfAttention.o",
        "blocks.{}.cross_attention_norm": f"{cross}.layer_norm",
        "blocks.{}.cross_attention.q": f"{cross}.EncDecAttention.q",
        "blocks.{}.cross_attention.kv": tuple(f"{cross}.EncDecAttention.{part}" for part in "kv"),
        "blocks.{}.cross_attention.out": f"{cross}.EncDecAttention.o",
        "blocks.{}.feed_forward_norm": f"{fed}.layer_norm",
        "blocks.{}.feed_forward.up": f"{fed}.DenseReluDense.wi",
        "blocks.{}.feed_forward.up, gated": (f"{fed}.DenseReluDense.wi_0", f"{fed}.DenseReluDense.wi_1"),
        "blocks.{}.feed_forward.down": f"{fed}.DenseReluDense.wo",
        "norm": f"{side}.final_layer_norm",
    }


def _like_t5(torch_name: str, may_scale: bool, feed_forward: str, **sizes: int) -> Architecture:
    def language_head(config: Config) -> LanguageHead:
        scales = may_scale and switch(config, "scale_decoder_outputs")
        return LanguageHead(config, bias=False, scale=config.hidden_size**-0.5 if scales else 1.0)

    return Architecture(
        torch_class=f"{torch_name}Model",
        prefix="",
        keys={
            "vocab_size": ("vocab_size", sizes["vocab"]),
            "hidden_size": ("d_model", 512),
            "head_dim": ("d_kv", 64),
            "intermediate_size": ("d_ff", sizes["inner"]),
            "num_hidden_layers": ("num_layers", sizes["layers"]),
            "num_attention_heads": ("num_heads", sizes["heads"]),
            "max_position_embeddings": ("max_position_embeddings", _LONGEST),
            "hidden_act": ("dense_act_fn", None),
            "layer_norm_eps": ("layer_norm_epsilon", 1e-6),
            "initializer_range": ("initializer_factor", 1.0),
            "pad_token_id": ("pad_token_id", 0),
            **dict.fromkeys(("embedding_dropout", "attention_dropout", "hidden_dropout"), ("dropout_rate", 0.1)),
        },
        defaults={"feed_forward_proj": feed_forward, "eos_token_id": 1, "decoder_start_token_id": 0},
        other_keys=(
            "feed_forward_proj",
            "is_gated_act",
            "num_decoder_layers",
            "scale_decoder_outputs",
            "relative_attention_num_buckets",
            "relative_attention_max_distance",
        ),
        fixed={"is_decoder": False},
        tidy=_tidy,
        describe=lambda config: _stack(config, config.num_hidden_layers, decodes=False),
        names=_names("encoder", 1),
        decoder=Decoder(_describe_decoder, _names("decoder", 2), "num_decoder_layers"),
        draw=_draw,
        heads={
            "seq2seq-lm": HeadSpec(
                f"{torch_name}ForConditionalGeneration", language_head, {"decoder": "lm_head"}, tied_by_tensors=True
            ),
            "encoder": encoder_head(f"{torch_name}EncoderModel"),
        },
        leftovers=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
        overflows_float16=True,
    )


T5 = _like_t5("T5", True, "relu", vocab=32128, inner=2048, layers=6, heads=8)
MT5 = _like_t5("MT5", False, "gated-gelu", vocab=250112, inner=1024, layers=8, heads=6)
