"""CLIP's image encoder (Radford et al., 2021): a ViT with a norm before its blocks, and one for its pooled output."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import check_number
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import HeadSpec, Whole, positive, usual_attention, usual_block
from jaxformers.models.config import Config
from jaxformers.models.families.clip import CLIP_TEXT, projection, tower_config
from jaxformers.models.heads import ProjectionHead
from jaxformers.models.like_vit import IMAGE_KEYS, SIZE_KEYS, image_fields, image_stack, patches

_PROJECTED, _SCALE = "CLIPVisionModelWithProjection", "logit_scale_init_value"


def _describe(config: Config) -> StackSpec:
    spread = positive(config, "initializer_factor", 1.0) * config.hidden_size**-0.5
    block = usual_block(config, usual_attention(config, causal=False), "pre")
    media = patches(config, bias=False, class_spread=spread)
    return image_stack(config, block, media, embedding_norm=True, pools_first=True, norms_only_pooled=True)


def _take(whole: Mapping[str, Any]) -> dict[str, Any]:
    return tower_config(whole, "vision", _PROJECTED) | {_SCALE: whole.get(_SCALE, 2.6592)}


def _join(text: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
    shared = {key: vision[key] for key in ("projection_dim", "dtype")} | {_SCALE: vision.pop(_SCALE)}
    return {"model_type": "clip", "architectures": ["CLIPModel"], "text_config": text, "vision_config": vision} | shared


def _projection(config: Config) -> ProjectionHead:
    """Only a tower that was taken from a whole model has the scale."""
    given = config.to_dict()
    return projection(config, check_number(_SCALE, given[_SCALE]) if _SCALE in given else None)


CLIP_VISION = dataclasses.replace(
    CLIP_TEXT,
    torch_class="CLIPVisionModel",
    prefix="vision_model.",
    reads="pixel_values",
    keys={
        **SIZE_KEYS,
        "intermediate_size": ("intermediate_size", 3072),
        **{field: CLIP_TEXT.keys[field] for field in ("hidden_act", "layer_norm_eps", "attention_dropout")},
    },
    other_keys=(*CLIP_TEXT.other_keys, *IMAGE_KEYS),
    defaults={"image_size": 224, "patch_size": 32},
    derive=image_fields,
    part_of={},
    tower_of={"clip": Whole(_take, _join)},
    describe=_describe,
    names={
        **{path: name for path, name in CLIP_TEXT.names.items() if path != "words"},
        "media.projection": "embeddings.patch_embedding",
        "media.class_token": "embeddings.class_embedding",
        "embedding_norm": "pre_layrnorm",
        "norm": "post_layernorm",
    },
    ranks={"logit_scale": 0},
    heads={
        "embedding": HeadSpec(
            _PROJECTED, _projection, {"projection": "visual_projection", "logit_scale": "logit_scale"}
        )
    },
    leftovers=r"embeddings\.position_ids|(text_model|text_projection)\..*",
)
