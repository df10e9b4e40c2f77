"""CLIP's text encoder (Radford et al., 2021): causal, and pooled at the end token."""

import math
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError, check_integer
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import (
    Architecture,
    Draw,
    HeadSpec,
    positive,
    size,
    usual_attention,
    usual_block,
    usual_stack,
)
from jaxformers.models.config import Config
from jaxformers.models.heads import ProjectionHead

_PROJECTED = "CLIPTextModelWithProjection"
# Older configs name this id, which is not the end token's. That token has the vocabulary's highest id.
_WRONG_END = 2


def describe(config: Config) -> StackSpec:
    end = check_integer("eos_token_id", config.to_dict()["eos_token_id"], 0)
    block = usual_block(config, usual_attention(config, causal=True), "pre")
    blocks = [block] * config.num_hidden_layers
    return usual_stack(config, blocks, pooled_token="highest" if end == _WRONG_END else end, reports_normed_last=False)


def tower_config(whole: Mapping[str, Any], side: str, torch_class: str) -> dict[str, Any]:
    """Where an older config has both keys, transformers takes the first alone."""
    tower = whole.get(f"{side}_config_dict")
    tower = whole.get(f"{side}_config") if tower is None else tower
    if not isinstance(tower, dict | None):
        raise InputError(f"{side}_config must be a JSON object.")
    own = {"model_type": f"clip_{side}_model", "architectures": [torch_class]}
    return (tower or {}) | own | {"projection_dim": whole.get("projection_dim", 512)}


def projection(config: Config, first_scale: float | None = None) -> ProjectionHead:
    return ProjectionHead(config, size(config, "projection_dim", 512, most=2**16), first_scale)


def _draw(config: Config, path: str) -> Draw:
    plain = config.hidden_size**-0.5
    deep = plain / math.sqrt(2 * config.num_hidden_layers)
    spreads = {"qkv": deep, "out": plain, "up": plain / math.sqrt(2), "down": deep, "projection": plain}
    factor = positive(config, "initializer_factor", 1.0)
    return Draw(factor * (config.initializer_range if ".media." in path else spreads.get(path.split(".")[-2], 0.02)))


CLIP_TEXT = Architecture(
    torch_class="CLIPTextModel",
    prefix="text_model.",
    always_prefixed=True,
    keys={
        "vocab_size": ("vocab_size", 49408),
        "hidden_size": ("hidden_size", 512),
        "num_hidden_layers": ("num_hidden_layers", 12),
        "num_attention_heads": ("num_attention_heads", 8),
        "intermediate_size": ("intermediate_size", 2048),
        "max_position_embeddings": ("max_position_embeddings", 77),
        "hidden_act": ("hidden_act", "quick_gelu"),
        "layer_norm_eps": ("layer_norm_eps", 1e-5),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    other_keys=("projection_dim", "initializer_factor"),
    fixed={"pruned_heads": {}},
    defaults={"bos_token_id": 49406, "eos_token_id": 49407},
    part_of={"clip": lambda whole: tower_config(whole, "text", _PROJECTED)},
    describe=describe,
    names={
        "words": "embeddings.token_embedding",
        "positions": "embeddings.position_embedding",
        "blocks.{}.attention_norm": "encoder.layers.{}.layer_norm1",
        "blocks.{}.attention.qkv": tuple(f"encoder.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.out": "encoder.layers.{}.self_attn.out_proj",
        "blocks.{}.feed_forward_norm": "encoder.layers.{}.layer_norm2",
        "blocks.{}.feed_forward.up": "encoder.layers.{}.mlp.fc1",
        "blocks.{}.feed_forward.down": "encoder.layers.{}.mlp.fc2",
        "norm": "final_layer_norm",
    },
    draw=_draw,
    heads={"embedding": HeadSpec(_PROJECTED, projection, {"projection": "text_projection"})},
    leftovers=r"embeddings\.position_ids|logit_scale|(vision_model|visual_projection)\..*",
)
