"""BART (Lewis et al., 2020), and Marian (Junczys-Dowmunt et al., 2018), which has sinusoids and no first norm."""

import dataclasses
from typing import Any

from jaxformers.errors import InputError
from jaxformers.layers.specs import Order, StackSpec
from jaxformers.models.architecture import (
    Architecture,
    Decoder,
    HeadSpec,
    Names,
    encoder_head,
    switch,
    usual_attention,
    usual_block,
    usual_feed_forward,
    usual_stack,
)
from jaxformers.models.config import Config, checked_field
from jaxformers.models.heads import LanguageHead, SequenceHead, Transform

_FIRST_POSITION = 2
_SIZES = {
    "num_hidden_layers": ("layers", 12),
    "num_attention_heads": ("attention_heads", 16),
    "intermediate_size": ("ffn_dim", 4096),
}


def bart_stack(config: Config, side: str, order: Order = "post", **changes: Any) -> StackSpec:
    given, decodes = config.to_dict(), side == "decoder"
    sizes = {
        field: checked_field(field, f"{side}_{key}", given.get(f"{side}_{key}") or default)
        for field, (key, default) in _SIZES.items()
    }
    config = dataclasses.replace(config, layer_norm_eps=1e-5, **sizes)
    if config.hidden_size % (heads := config.num_attention_heads):
        raise InputError(f"d_model={config.hidden_size} is not a multiple of {side}_attention_heads={heads}.")
    dropout = checked_field("dropout", "activation_dropout", given.get("activation_dropout", 0.0))
    cross = usual_attention(config, causal=False) if decodes else None
    feed_forward = usual_feed_forward(config, dropout=dropout)
    block = usual_block(config, usual_attention(config, causal=decodes), order, cross=cross, feed_forward=feed_forward)
    scale = config.hidden_size**0.5 if switch(config, "scale_embedding") else 1.0
    return usual_stack(config, [block] * config.num_hidden_layers, word_scale=scale, scales_embeds=False, **changes)


def bart_names(side: str, norm: str = "layernorm_embedding") -> Names:
    layer = f"{side}.layers.{{}}"
    return {
        "words": "shared",
        "positions": f"{side}.embed_positions",
        "norm": f"{side}.{norm}",
        "blocks.{}.attention.qkv": tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.out": f"{layer}.self_attn.out_proj",
        "blocks.{}.attention_norm": f"{layer}.self_attn_layer_norm",
        "blocks.{}.cross_attention.q": f"{layer}.encoder_attn.q_proj",
        "blocks.{}.cross_attention.kv": tuple(f"{layer}.encoder_attn.{part}_proj" for part in "kv"),
        "blocks.{}.cross_attention.out": f"{layer}.encoder_attn.out_proj",
        "blocks.{}.cross_attention_norm": f"{layer}.encoder_attn_layer_norm",
        "blocks.{}.feed_forward.up": f"{layer}.fc1",
        "blocks.{}.feed_forward.down": f"{layer}.fc2",
        "blocks.{}.feed_forward_norm": f"{layer}.final_layer_norm",
    }


def _language_head(torch_class: str) -> HeadSpec:
    names = {"decoder": "lm_head", "bias": "final_logits_bias"}
    return HeadSpec(torch_class, lambda config: LanguageHead(config, bias=True), names, bias_is_buffer=True)


def _classifier(config: Config) -> SequenceHead:
    if not config.eos_token_ids:
        raise InputError("BART classifies a text at its end token, but the config has no eos_token_id.")
    return SequenceHead(config, config.eos_token_ids[0], transform=Transform("tanh"), drops_input=True)


BART = Architecture(
    torch_class="BartModel",
    prefix="model.",
    keys={
        "vocab_size": ("vocab_size", 50265),
        "hidden_size": ("d_model", 1024),
        **{field: (f"encoder_{key}", default) for field, (key, default) in _SIZES.items()},
        "max_position_embeddings": ("max_position_embeddings", 1024),
        "hidden_act": ("activation_function", "gelu"),
        "embedding_dropout": ("dropout", 0.1),
        "hidden_dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
        "initializer_range": ("init_std", 0.02),
        "pad_token_id": ("pad_token_id", 1),
    },
    defaults={"bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2},
    other_keys=("scale_embedding", "activation_dropout", *(f"decoder_{key}" for key, _ in _SIZES.values())),
    fixed={"is_decoder": False},
    tidy=lambda given: given if given.get("id2label") else {"num_labels": 3} | given,
    derive=lambda given: {
        "first_position": _FIRST_POSITION,
        "max_position_embeddings": given.get("max_position_embeddings", 1024) + _FIRST_POSITION,
    },
    describe=lambda config: bart_stack(config, "encoder"),
    names=bart_names("encoder"),
    decoder=Decoder(
        lambda config: bart_stack(config, "decoder"), bart_names("decoder"), "decoder_layers", needs_ids=False
    ),
    heads={
        "seq2seq-lm": _language_head("BartForConditionalGeneration"),
        "sequence-classification": HeadSpec(
            "BartForSequenceClassification",
            _classifier,
            {"dense": "classification_head.dense", "classifier": "classification_head.out_proj"},
        ),
        "encoder": encoder_head(),
    },
    leftovers=r"(en|de)coder\.version",
)


def _marian_stack(config: Config, side: str) -> StackSpec:
    return bart_stack(config, side, learned_positions=0, sinusoid_steps=config.hidden_size / 2, norm=None)


MARIAN = dataclasses.replace(
    BART,
    torch_class="MarianModel",
    keys={**BART.keys, "vocab_size": ("vocab_size", 58101), "pad_token_id": ("pad_token_id", 58100)},
    defaults={"eos_token_id": 0, "decoder_start_token_id": 58100},
    fixed={**BART.fixed, "share_encoder_decoder_embeddings": True},
    tidy=lambda given: given,
    derive=lambda given: {},
    describe=lambda config: _marian_stack(config, "encoder"),
    decoder=Decoder(lambda config: _marian_stack(config, "decoder"), bart_names("decoder"), "decoder_layers"),
    heads={"seq2seq-lm": _language_head("MarianMTModel"), "encoder": encoder_head()},
    leftovers=r"(en|de)coder\.embed_positions\.weight",
)
