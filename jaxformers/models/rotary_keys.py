"""A config's rotary keys, as transformers 5 writes them and as earlier versions did."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.kernels.rotary import Rotary, llama3_rates, plain_rates, yarn_rates
from jaxformers.models.config import Config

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
    check_choice("rope_type", settings["rope_type"], ("default", "linear", "llama3", "yarn", "dynamic", "longrope"))
    original = "original_max_position_embeddings"
    length = given.get(original) or settings.get(original) or given["max_position_embeddings"]
    if settings["rope_type"] == "dynamic":
        length = given["max_position_embeddings"]
    settings[original] = check_integer(original, length, 1)
    if settings["rope_type"] in ("yarn", "longrope"):
        settings.setdefault("factor", given["max_position_embeddings"] / length)
    return settings


def settings_by_kind(given: Mapping[str, Any], kind: str, base: Any, scaling: Any = None) -> dict[str, Any]:
    """For a config with rotary keys for each kind of layer. `base` and `scaling` are what its older keys say."""
    by_kind = given.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not all(isinstance(one or {}, dict) for one in (*by_kind.values(), scaling)):
        raise InputError("rope_parameters must hold an object for each kind of layer, and rope_scaling must be one.")
    own = (by_kind.get(kind) or {}) | (scaling or {})
    if scaling and "rope_type" not in scaling:  # transformers then keeps the default type.
        own.setdefault("rope_type", "default")
    settings = rotary_settings(
        {"rope_parameters": own, "max_position_embeddings": given["max_position_embeddings"]}, base, 1.0
    )
    check_choice("partial_rotary_factor", settings["partial_rotary_factor"], (1.0,))
    return settings


def usual_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    return rotary_settings(given, given.get("rope_theta", 10000.0), given.get("partial_rotary_factor") or 1.0)


def usual_rotary(config: Config, may_be_partial: bool = False) -> Rotary:
    settings = usual_settings(config.to_dict())
    if not may_be_partial:
        check_choice("partial_rotary_factor", settings["partial_rotary_factor"], (1.0,))
    return read_rotary(settings, config.head_dim or config.hidden_size // config.num_attention_heads)


def usual_window(given: Mapping[str, Any]) -> dict[str, int]:
    """A `derive`."""
    return {"max_position_embeddings": longest_row(usual_settings(given), given["max_position_embeddings"])}


def longest_row(settings: Mapping[str, Any], stated: int) -> int:
    """A config with linear, dynamic or YaRN scaling may still state the length from before it."""
    if settings["rope_type"] not in ("linear", "yarn", "dynamic"):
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
    if kind == "dynamic":
        return dataclasses.replace(Rotary.of(rates), original_length=length, growth=factor)
    if kind == "longrope":
        short, long = (rates / _factors(settings, key, len(rates)) for key in ("short_factor", "long_factor"))
        usual_gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(length, 2)))
        rotary = Rotary.of(short, _positive(settings, "attention_factor", usual_gain))
        return dataclasses.replace(rotary, original_length=length, long_rates=tuple(long.tolist()))
    if kind == "llama3":
        slow = _positive(settings, "low_freq_factor")
        fast = check_number("high_freq_factor", settings.get("high_freq_factor"), above=slow)
        return Rotary.of(llama3_rates(rates, factor, length, slow, fast))
    slow, fast = _positive(settings, "beta_slow", 1), _positive(settings, "beta_fast", 32)
    rates = yarn_rates(base, channels, factor, length, slow, fast, bool(settings.get("truncate", True)))
    return Rotary.of(rates, _yarn_gain(settings, factor))


def _factors(settings: Mapping[str, Any], key: str, count: int) -> np.ndarray:
    factors = settings.get(key)
    if not isinstance(factors, list) or len(factors) != count:
        raise InputError(f"The rotary {key} must list {count} numbers, one for each pair of channels.")
    return np.array([check_number(f"The rotary {key}", one, above=0) for one in factors], np.float32)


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
