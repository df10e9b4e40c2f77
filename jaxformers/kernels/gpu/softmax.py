"""What the attention kernels share: 64 queries meet 64 keys at a time, and keep a running softmax in float32."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformers.kernels.gpu import tiles

KEYS = 64
# Scores and logarithms are to base 2, whose exponential is one instruction.
_LOG2_E = math.log2(math.e)
# Finite, so that a query that has seen no key yet never subtracts infinity from itself.
_FLOOR = float(jnp.finfo(jnp.float32).min)


class Softmax(NamedTuple):
    peak: Float[Array, " queries"]
    mass: Float[Array, " queries"]
    total: Float[Array, "queries depth"]

    @classmethod
    def empty(cls, depth: int) -> "Softmax":
        zeros = tiles.full((tiles.ROWS, depth), 0)
        return cls(zeros.max(1) + _FLOOR, zeros.max(1), zeros)

    def add(self, scores: Float[Array, "queries keys"], shown: Bool[Array, "queries keys"], values: Any) -> "Softmax":
        """A hidden key's value must be finite, since it is multiplied by zero."""
        scores = jnp.where(shown, scores, -jnp.inf)
        peak = jnp.maximum(self.peak, scores.max(1))
        weights = jnp.exp2(scores - tiles.across(peak, KEYS))
        decay = jnp.exp2(self.peak - peak)
        total = self.total * tiles.across(decay, self.total.shape[1])
        total = tiles.add_product(total, weights.astype(values.dtype), values)
        return Softmax(peak, self.mass * decay + weights.sum(1), total)

    def average(self) -> Float[Array, "queries depth"]:
        # The key at the peak weighs exactly 1, so this changes only a query that saw none, whose total is zero.
        return self.total * tiles.across(1 / jnp.maximum(self.mass, 1.0), self.total.shape[1])

    def log_mass(self) -> Float[Array, " queries"]:
        return self.peak + jnp.log(jnp.maximum(self.mass, 1.0)) * _LOG2_E


def scores_of(queries: Any, keys: Any, scale: float, bias: Float[Array, "queries keys"] | None) -> Array:
    if bias is None:
        return tiles.multiply((queries, tiles.transposed(keys))) * (scale * _LOG2_E)
    # Starting from the bias spares registers.
    return tiles.add_product(bias * (1 / scale), queries, tiles.transposed(keys)) * (scale * _LOG2_E)


def relative_bias(table: Any, heads: int, head: Array, distances: Int[Array, "queries keys"]) -> Array | None:
    """From a flattened `RelativeBias`, if there is one."""
    if table is None:
        return None
    size = table.shape[0] // heads
    return tiles.gather(table, head * size + jnp.minimum(jnp.maximum(distances + size // 2, 0), size - 1))
