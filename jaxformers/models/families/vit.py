"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from jaxformers.errors import InputError
from jaxformers.layers.specs import StackSpec
from jaxformers.models.architecture import Architecture, HeadSpec, switch, usual_attention, usual_block
from jaxformers.models.config import Config
from jaxformers.models.heads import SequenceHead
from jaxformers.models.like_vit import IMAGE_KEYS, SIZE_KEYS, image_fields, image_stack, patches

_LAYER, _PARTS = "encoder.layer.{}", ("query", "key", "value")
# Files keep the names on the left. Since transformers 5, modules have those on the right.
_RENAMED = {
    **{f"attention.attention.{part}": f"attention.{part[0]}_proj" for part in _PARTS},
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "encoder.layer.": "layers.",
}


def _describe(config: Config) -> StackSpec:
    if (width := config.to_dict().get("pooler_output_size")) not in (None, config.hidden_size):
        raise InputError(f"pooler_output_size={width!r} is not supported. Only the hidden size is implemented.")
    attention = usual_attention(config, causal=False, bias=switch(config, "qkv_bias", True))
    return image_stack(config, usual_block(config, attention, "pre"), patches(config), pooler=True)


VIT = Architecture(
    torch_class="ViTModel",
    prefix="vit.",
    reads="pixel_values",
    keys={
        **SIZE_KEYS,
        "intermediate_size": ("intermediate_size", 3072),
        "hidden_act": ("hidden_act", "gelu"),
        "layer_norm_eps": ("layer_norm_eps", 1e-12),
        "embedding_dropout": ("hidden_dropout_prob", 0.0),
        "hidden_dropout": ("hidden_dropout_prob", 0.0),
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
    },
    defaults={"image_size": 224, "patch_size": 16},
    other_keys=(*IMAGE_KEYS, "qkv_bias", "pooler_output_size"),
    fixed={"pooler_act": "tanh", "pruned_heads": {}},
    derive=image_fields,
    describe=_describe,
    names={
        "media.projection": "embeddings.patch_embeddings.projection",
        "media.class_token": "embeddings.cls_token",
        "positions.weight": "embeddings.position_embeddings",
        "blocks.{}.attention_norm": f"{_LAYER}.layernorm_before",
        "blocks.{}.attention.qkv": tuple(f"{_LAYER}.attention.attention.{part}" for part in _PARTS),
        "blocks.{}.attention.out": f"{_LAYER}.attention.output.dense",
        "blocks.{}.feed_forward_norm": f"{_LAYER}.layernorm_after",
        "blocks.{}.feed_forward.up": f"{_LAYER}.intermediate.dense",
        "blocks.{}.feed_forward.down": f"{_LAYER}.output.dense",
        "norm": "layernorm",
        "pooler": "pooler.dense",
    },
    ranks={"embeddings.cls_token": 3, "embeddings.position_embeddings": 3},
    renames={live.replace(".", r"\."): stored for stored, live in _RENAMED.items()},
    live_names=_RENAMED,
    heads={
        "image-classification": HeadSpec(
            "ViTForImageClassification", lambda config: SequenceHead(config, "first"), {"classifier": "classifier"}
        )
    },
    leftovers=r"embeddings\.mask_token|decoder\.0\.(weight|bias)",
)
