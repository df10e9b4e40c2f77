"""DINOv2 (Oquab et al., 2024): a ViT with a learnt scale on each branch, for images of any size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import check_number
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    HeadSpec,
    positive,
    switch,
    usual_attention,
    usual_block,
    usual_feed_forward,
)
from jaxformers.models.config import Config, checked_field
from jaxformers.models.families.vit import VIT
from jaxformers.models.heads import FirstAndMeanHead
from jaxformers.models.like_vit import IMAGE_KEYS, image_fields, image_stack, patches

_LAYER = "encoder.layer.{}"
_RENAMED = {stored: live for stored, live in VIT.live_names.items() if stored.startswith("attention.")}


def _describe(config: Config) -> StackSpec:
    feed_forward = usual_feed_forward(config)
    if switch(config, "use_swiglu_ffn"):
        inner = (config.intermediate_size * 2 // 3 + 7) // 8 * 8
        feed_forward = usual_feed_forward(config, inner=inner, activation="silu", gated=True)
    attention = usual_attention(config, causal=False, bias=switch(config, "qkv_bias", True))
    options = {"feed_forward": feed_forward, "layer_scale": positive(config, "layerscale_value", 1.0)}
    block = usual_block(config, attention, "pre", attended_dropout=0.0, fed_dropout=0.0, **options)
    return image_stack(config, block, patches(config, interpolates=True), pools_first=True)


def _fields(given: Mapping[str, Any]) -> dict[str, Any]:
    inner = int(given.get("hidden_size", 768) * check_number("mlp_ratio", given.get("mlp_ratio", 4), above=0))
    return image_fields(given) | {"intermediate_size": checked_field("intermediate_size", "mlp_ratio", inner)}


DINOV2 = dataclasses.replace(
    VIT,
    torch_class="Dinov2Model",
    prefix="dinov2.",
    keys={field: key for field, key in VIT.keys.items() if field != "intermediate_size"}
    | {"layer_norm_eps": ("layer_norm_eps", 1e-6)},
    defaults={"image_size": 224, "patch_size": 14},
    other_keys=(*IMAGE_KEYS, "qkv_bias", "mlp_ratio", "use_swiglu_ffn", "layerscale_value"),
    fixed={"pruned_heads": {}},
    tidy=lambda given: given | {"use_mask_token": False},  # Only pretraining has a use for it, so it is not kept.
    derive=_fields,
    describe=_describe,
    names={
        **VIT.names,
        "blocks.{}.attention_norm": f"{_LAYER}.norm1",
        "blocks.{}.attention_scale.weight": f"{_LAYER}.layer_scale1.lambda1",
        "blocks.{}.feed_forward_norm": f"{_LAYER}.norm2",
        "blocks.{}.feed_forward.up": f"{_LAYER}.mlp.fc1",
        "blocks.{}.feed_forward.up, gated": (f"{_LAYER}.mlp.gate_proj", f"{_LAYER}.mlp.up_proj"),
        "blocks.{}.feed_forward.down": f"{_LAYER}.mlp.fc2",
        "blocks.{}.feed_forward.down, gated": f"{_LAYER}.mlp.down_proj",
        "blocks.{}.feed_forward_scale.weight": f"{_LAYER}.layer_scale2.lambda1",
    },
    renames={live.replace(".", r"\."): stored for stored, live in _RENAMED.items()} | {"weights_out": "down_proj"},
    cuts={"weights_in": ("gate_proj", "up_proj")},
    live_names=_RENAMED,
    heads={
        "image-classification": HeadSpec("Dinov2ForImageClassification", FirstAndMeanHead, {"classifier": "classifier"})
    },
)
