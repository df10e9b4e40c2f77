"""A config's rotary keys, as transformers 5 writes them and as earlier versions did."""

import math
from collections.abc import Mapping
from typing import Any

from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.kernels.rotary import Rotary, llama3_rates, plain_rates, yarn_rates

ROTARY_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_MOST_POSITIONS = 2**24  # float32 counts no further.


def rotary_settings(given: Mapping[str, Any], base: Any, share: Any) -> dict[str, Any]:
    """All of them in one dict. `base` and `share` are what the family's older keys say."""
    stated = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(stated, dict) or any(isinstance(value, dict) for value in stated.values()):
        raise InputError("rope_parameters and rope_scaling must each be one JSON object, for all the layers.")
    settings = {"rope_type": stated.get("type", "default"), "rope_theta": base, "partial_rotary_factor": share}
    settings |= {key: value for key, value in stated.items() if value is not None}
    check_choice("rope_type", settings["rope_type"], ("default", "linear", "llama3", "yarn"))
    original = "original_max_position_embeddings"
    length = given.get(original) or settings.get(original) or given["max_position_embeddings"]
    settings[original] = check_integer(original, length, 1)
    if settings["rope_type"] == "yarn":
        settings.setdefault("factor", given["max_position_embeddings"] / length)
    return settings


def longest_row(settings: Mapping[str, Any], stated: int) -> int:
    """A config with linear or YaRN scaling may still state the length from before it."""
    if settings["rope_type"] not in ("linear", "yarn"):
        return stated
    stretched = _positive(settings, "factor") * settings["original_max_position_embeddings"]
    return max(stated, int(min(stretched, _MOST_POSITIONS)))


def read_rotary(settings: Mapping[str, Any], depth: int) -> Rotary:
    kind, base = settings["rope_type"], check_number("rope_theta", settings["rope_theta"], above=1)
    channels = int(depth * check_number("partial_rotary_factor", settings["partial_rotary_factor"], above=0, most=1))
    if channels % 2 or not channels:
        raise InputError(f"Rotary positions turn pairs of channels, but head_dim={depth} leaves them {channels}.")
    rates = plain_rates(base, channels)
    if kind == "default":
        return Rotary.of(rates)
    factor, length = _positive(settings, "factor"), settings["original_max_position_embeddings"]
    if kind == "linear":
        return Rotary.of(rates / factor)
    if kind == "llama3":
        slow = _positive(settings, "low_freq_factor")
        fast = check_number("high_freq_factor", settings.get("high_freq_factor"), above=slow)
        return Rotary.of(llama3_rates(rates, factor, length, slow, fast))
    slow, fast = _positive(settings, "beta_slow", 1), _positive(settings, "beta_fast", 32)
    rates = yarn_rates(base, channels, factor, length, slow, fast, bool(settings.get("truncate", True)))
    return Rotary.of(rates, _yarn_gain(settings, factor))


def _yarn_gain(settings: Mapping[str, Any], factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if "attention_factor" in settings:
        return _positive(settings, "attention_factor")
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(_positive(settings, "mscale")) / gain(_positive(settings, "mscale_all_dim"))
    return gain(1)


def _positive(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    return check_number(f"The rotary {key}", settings.get(key) or default, above=0)
