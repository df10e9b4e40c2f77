"""M2M-100 (Fan et al., 2020) and NLLB: a BART with sinusoids, which normalises what each branch reads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import check_integer
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import Decoder, encoder_head, plain_language_head
from jaxformers.models.config import Config
from jaxformers.models.families.bart import BART, bart_names, bart_stack


def _stack(config: Config, side: str) -> StackSpec:
    return bart_stack(config, side, "pre", learned_positions=0, sinusoid_steps=max(config.hidden_size // 2 - 1.0, 1.0))


def _positions_after_padding(given: Mapping[str, Any]) -> dict[str, int]:
    first = check_integer("pad_token_id", given.get("pad_token_id", 1), 0) + 1
    return {"first_position": first, "max_position_embeddings": given.get("max_position_embeddings", 1024) + first}


M2M_100 = dataclasses.replace(
    BART,
    torch_class="M2M100Model",
    keys={
        **BART.keys,
        "vocab_size": ("vocab_size", 128112),
        "hidden_act": ("activation_function", "relu"),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    defaults={**BART.defaults, "scale_embedding": True},
    tidy=lambda given: given,
    derive=_positions_after_padding,
    describe=lambda config: _stack(config, "encoder"),
    names=bart_names("encoder", norm="layer_norm"),
    decoder=Decoder(
        lambda config: _stack(config, "decoder"), bart_names("decoder", norm="layer_norm"), "decoder_layers"
    ),
    heads={
        "seq2seq-lm": plain_language_head("M2M100ForConditionalGeneration"),
        "encoder": encoder_head(),
    },
    leftovers=r"(en|de)coder\.(embed_positions\.(weights|_float_tensor)|version)",
)
