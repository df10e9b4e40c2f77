"""Rotary positions (Su et al., 2021), and the ways of stretching them over a longer text."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.kernels.attention_xla import Joined
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls


@dataclasses.dataclass(frozen=True, order=True)
class Rotary:
    """Channel `i` of a head turns together with channel `i + len(rates)`. Any later channels stay as they are."""

    rates: tuple[float, ...]
    """In radians for each position."""
    gain: float = 1.0
    original_length: int = 0
    """If set, a row that is longer than this has other rates, by one of the next two."""
    long_rates: tuple[float, ...] = ()
    """LongRoPE's (Ding et al., 2024)."""
    growth: float = 0.0
    """Dynamic scaling: the slowest channel is slowed by so much more for each further `original_length`."""

    @classmethod
    def of(cls, rates: Float[np.ndarray, " pairs"], gain: float = 1.0) -> "Rotary":
        return cls(tuple(rates.tolist()), gain)

    def rates_for(self, lengths: Int[Array, "batch length"] | None) -> Float[Array | np.ndarray, "batch length pairs"]:
        """By the length of each token's row."""
        rates = np.array([[self.rates]], np.float32)
        if not self.original_length or lengths is None:
            return rates
        excess = jnp.maximum(lengths - self.original_length, 0)[..., None].astype(jnp.float32)
        if self.long_rates:
            return jnp.where(excess > 0, np.array([[self.long_rates]], np.float32), rates)
        shares = np.linspace(0, 1, len(self.rates), dtype=np.float32)[None, None]
        return rates * (1 + excess * (self.growth / self.original_length)) ** -shares

    def horizon(self, prompt_length: int, length: int) -> int:
        """The length by which a generated text's earlier tokens are turned, as in transformers.

        With LongRoPE they are computed again when the text passes the original length. With dynamic scaling they stay.
        """
        if self.long_rates:
            return self.original_length + (max(prompt_length, length) > self.original_length)
        return max(prompt_length, self.original_length)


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
    cos: Float[Array, "batch length pairs"]
    sin: Float[Array, "batch length pairs"]

    @classmethod
    def at(
        cls, positions: Int[Array, "batch length"], rotary: Rotary, lengths: Int[Array, "batch length"] | None = None
    ) -> "Rotation":
        angles = positions[..., None].astype(jnp.float32) * rotary.rates_for(lengths)
        # XLA on a CPU takes a sine for cheap, and would work it out again in every layer. It never repeats a division.
        one = 1 + 0 * angles
        return cls(jnp.cos(angles) * rotary.gain / one, jnp.sin(angles) * rotary.gain / one)


@functools.partial(jax.jit, static_argnames=("epsilon", "offset", "implementation"))
def rotate_heads(
    qkv: Joined,
    rotation: Rotation,
    scales: tuple[Float[Array, " depth"], Float[Array, " depth"]] | None = None,
    live: Int[Array, ""] | None = None,
    *,
    epsilon: float = 0.0,
    offset: float = 0.0,
    implementation: Implementation | None = None,
) -> Joined:
    """Turn the queries and keys, in float32. With `scales` for the two, plus `offset`, each has an RMS norm first."""
    options: dict[str, Any] = {"epsilon": epsilon, "offset": offset}
    reference = functools.partial(_reference, **options)
    native = functools.partial(calls.rotate_heads, live=live, **options) if qkv.dtype == jnp.float32 else None
    return dispatch(implementation, reference, qkv, rotation, jax.tree.map(jnp.float32, scales), native=native)


def _reference(
    qkv: Array, rotation: Rotation, scales: tuple[Array, Array] | None, *, epsilon: float, offset: float
) -> Array:
    """All the parts are treated alike, and the values then put back, so that XLA needs few kernels."""
    x, parts = qkv.astype(jnp.float32), qkv.shape[3]
    if scales is not None:
        by_part = jnp.where((np.arange(parts) < parts - 2)[:, None], scales[0][None], scales[1][None]) + offset
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * by_part[None, None, None]
    cos, sin = (table[:, :, None, None] for table in rotation)
    first, second, rest = jnp.split(x, (cos.shape[-1], 2 * cos.shape[-1]), -1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(qkv.dtype)
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, qkv.shape, 3) < parts - 1, turned, qkv)
