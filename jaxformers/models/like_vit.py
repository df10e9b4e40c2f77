"""What the families that read images have in common."""

from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError, check_integer
from jaxformers.layers.specs import BlockSpec, PatchesSpec, StackSpec
from jaxformers.models.architecture import size, usual_stack
from jaxformers.models.config import Config

IMAGE_KEYS = ("image_size", "patch_size", "num_channels")
SIZE_KEYS = {
    "hidden_size": ("hidden_size", 768),
    "num_hidden_layers": ("num_hidden_layers", 12),
    "num_attention_heads": ("num_attention_heads", 12),
}
_LONGEST_SIDE = 2**13


def _sides(given: Mapping[str, Any], key: str) -> tuple[int, int]:
    sides = given[key] if isinstance(given[key], list | tuple) else [given[key]] * 2
    if len(sides) != 2:
        raise InputError(f"{key}={given[key]!r} must be one number, or a height and a width.")
    height, width = (check_integer(key, side, 1, _LONGEST_SIDE) for side in sides)
    return height, width


def image_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """For `derive`."""
    (height, width), (patch, other) = _sides(given, "image_size"), _sides(given, "patch_size")
    if patch != other or patch > min(height, width):
        raise InputError(f"patch_size={given['patch_size']!r} is not supported. Give a square that fits the image.")
    return {"max_position_embeddings": 1 + (height // patch) * (width // patch), "classifier_dropout": 0.0}


def patches(config: Config, **changes: Any) -> PatchesSpec:
    given = config.to_dict()
    channels = size(config, "num_channels", 3, most=2**10)
    usual: dict[str, Any] = {"channels": channels, "class_spread": config.initializer_range}
    return PatchesSpec(size=_sides(given, "image_size"), patch=_sides(given, "patch_size")[0], **usual | changes)


def image_stack(config: Config, block: BlockSpec, media: PatchesSpec, **changes: Any) -> StackSpec:
    return usual_stack(config, [block] * config.num_hidden_layers, media=media, reports_normed_last=False, **changes)
