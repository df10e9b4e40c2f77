"""Whisper (Radford et al., 2022): a BART that normalises what each branch reads, and whose encoder reads sound."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxformers.kernels.positions import sinusoids
from jaxformers.layers.specs import FramesSpec, StackSpec
from jaxformers.models.architecture import Decoder, Draw, encoder_head, plain_language_head, size, usual_draw
from jaxformers.models.config import Config
from jaxformers.models.families.bart import BART, bart_names, bart_stack

_SIZES = {"layers": 4, "attention_heads": 6, "ffn_dim": 1536}


def _stack(config: Config, side: str, **changes: Any) -> StackSpec:
    """transformers reads scale_embedding, and does nothing with it."""
    return dataclasses.replace(bart_stack(config, side, "pre", **changes), word_scale=1.0)


def _encoder(config: Config) -> StackSpec:
    tokens = size(config, "max_source_positions", 1500)
    frames = FramesSpec(bands=size(config, "num_mel_bins", 80, most=2**10), frames=2 * tokens)
    return _stack(config, "encoder", media=frames, learned_positions=tokens)


def _draw(config: Config, path: str) -> Draw:
    if path != "backbone.positions.weight":
        return usual_draw(config, path)
    places, width = jnp.arange(_encoder(config).learned_positions, dtype=np.int32), config.hidden_size
    return Draw(0.0, mean=np.asarray(sinusoids(places[None], width, width // 2 - 1)[0]))


WHISPER = dataclasses.replace(
    BART,
    torch_class="WhisperModel",
    reads="input_features",
    keys={
        **BART.keys,
        "vocab_size": ("vocab_size", 51865),
        "hidden_size": ("d_model", 384),
        "max_position_embeddings": ("max_target_positions", 448),
        "embedding_dropout": ("dropout", 0.0),
        "hidden_dropout": ("dropout", 0.0),
        "pad_token_id": ("pad_token_id", 50256),
    },
    defaults={"bos_token_id": 50256, "eos_token_id": 50256, "decoder_start_token_id": 50257}
    | {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _SIZES.items()},
    other_keys=(*BART.other_keys, "max_source_positions", "num_mel_bins", "median_filter_width"),
    tidy=lambda given: given,
    derive=lambda given: {},
    describe=_encoder,
    draw=_draw,
    names={
        **bart_names("encoder", norm="layer_norm"),
        "words": "decoder.embed_tokens",
        "media.first": "encoder.conv1",
        "media.second": "encoder.conv2",
    },
    # A key's bias adds the same to all of a query's scores.
    absent=r".*\.k_proj\.bias",
    decoder=Decoder(
        lambda config: _stack(config, "decoder"), bart_names("decoder", norm="layer_norm"), "decoder_layers"
    ),
    heads={
        "seq2seq-lm": plain_language_head("WhisperForConditionalGeneration", "proj_out"),
        "encoder": encoder_head(),
    },
)
