"""Rotary positions (Su et al., 2021), and the ways of stretching them over a longer text."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True, order=True)
class Rotary:
    """Channel `i` of a head turns together with channel `i + len(rates)`. Any later channels stay as they are."""

    rates: tuple[float, ...]
    """In radians for each position."""
    gain: float = 1.0

    @classmethod
    def of(cls, rates: Float[np.ndarray, " pairs"], gain: float = 1.0) -> "Rotary":
        return cls(tuple(rates.tolist()), gain)


def plain_rates(base: float, channels: int) -> Float[np.ndarray, " pairs"]:
    # Rounded at the steps where transformers rounds: thousands of tokens in, a rate's last bit shows.
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


def llama3_rates(
    rates: Float[np.ndarray, " pairs"], factor: float, length: int, slow: float, fast: float
) -> Float[np.ndarray, " pairs"]:
    """Channels that turn fewer than `slow` times in the original `length` are slowed. Above `fast`, none is."""
    turns = length / (2 * math.pi / rates)
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    return (1 - kept) * rates / factor + kept * rates


def yarn_rates(
    base: float, channels: int, factor: float, length: int, slow: float, fast: float, whole_channels: bool
) -> Float[np.ndarray, " pairs"]:
    """The same bounds, but what lies between them is blended by channel (Peng et al., 2023)."""
    first, last = (channels * math.log(length / (turns * 2 * math.pi)) / (2 * math.log(base)) for turns in (fast, slow))
    if whole_channels:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    rates = plain_rates(base, channels)
    slowed = np.clip((np.arange(len(rates), dtype=np.float32) - first) / ((last - first) or 0.001), 0, 1)
    return slowed * rates / factor + (1 - slowed) * rates


class Rotation(NamedTuple):
    cos: Float[Array, "batch length 1 pairs"]
    sin: Float[Array, "batch length 1 pairs"]

    @classmethod
    def at(cls, positions: Int[Array, "batch length"], rotary: Rotary) -> "Rotation":
        angles = positions[..., None, None].astype(jnp.float32) * np.array([[[rotary.rates]]], np.float32)
        # XLA on a CPU takes a sine for cheap, and would work it out again in every layer. It never repeats a division.
        one = 1 + 0 * angles
        return cls(jnp.cos(angles) * rotary.gain / one, jnp.sin(angles) * rotary.gain / one)

    def apply(self, x: Float[Array, "batch length heads depth"]) -> Float[Array, "batch length heads depth"]:
        """In float32, whatever the type of `x`."""
        pairs = self.cos.shape[-1]
        first, second, rest = jnp.split(x.astype(jnp.float32), (pairs, 2 * pairs), -1)
        turned = (first * self.cos - second * self.sin, second * self.cos + first * self.sin, rest)
        return jnp.concatenate(turned, -1).astype(x.dtype)
