"""Rounding a matrix to int4 so that its outputs, not its weights, change least (GPTQ: Frantar et al., 2022).

Inputs are correlated. So one input's rounding error can be partly made up for by those that are not yet rounded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxformers.kernels.matrices.int4 import HALF, LEVELS, LEVELS_DEVIATION, Int4Matrix, packed
from jaxformers.kernels.matrices.quantized import BLOCK, FULL, PANEL, by_rows, to_blocks

_MOST_ROWS_AT_ONCE = 1024
_LEVELS = LEVELS.astype(np.float32)
_SCALE_FACTORS = np.linspace(0.9, 1.18, 12, dtype=np.float32)
_BOUNDS = (_LEVELS[1:] + _LEVELS[:-1]) / 2


@jax.jit
def to_int4(
    weight: Float[Array, "outputs inputs"],
    center: Float[Array, " inputs"],
    gain: Float[Array, " inputs"],
    covariance: Float[Array, "inputs inputs"],
    damping: float,
) -> tuple[Int4Matrix, Float[Array, " outputs"]]:
    """The matrix, and the variance of each output's error.

    `damping`, a share of the mean variance, is added to each input's. It keeps the rounding from trusting
    correlations that the calibration shows by chance.
    """
    outputs, inputs = weight.shape
    stored = -(-inputs // HALF) * HALF

    def rotate(x: Array) -> Array:
        return to_blocks(x).reshape(len(x), -1)[:, :stored]

    counts = np.where(np.arange(stored) < stored // BLOCK * BLOCK, 1, 2).astype(np.float32)  # A lone half counts twice.
    covariance = rotate(rotate(covariance * gain[None] * gain[:, None]).T) * counts[None] * counts[:, None]
    unit = jnp.maximum(jnp.diag(covariance / counts[None]).mean(), 1e-30)
    # Backwards, Cholesky's factor says how much of each input's error every later input takes on.
    factor = jnp.linalg.cholesky((covariance / unit + damping * np.diag(counts))[::-1, ::-1])[::-1, ::-1]
    feedback = jnp.triu(factor / jnp.diag(factor)[None], 1).T

    def some_rows(rows: Array) -> tuple[Array, ...]:
        codes, scales, residuals = _round(rotate(rows / gain[None] / BLOCK).T, feedback, jnp.diag(factor))
        variances = unit * jnp.square(residuals * jnp.diag(factor)[:, None]).sum(0)
        scales = scales.reshape(len(scales), -1, PANEL).transpose(1, 0, 2)
        return packed(codes.T), scales, jnp.dot(rows, center, precision=FULL), variances

    panels = -(-outputs // PANEL)
    parts = -(-outputs // _MOST_ROWS_AT_ONCE)
    results = by_rows(some_rows, weight, -(-panels // parts) * PANEL)
    values, scales, offset, variances = (jax.lax.collapse(result, 0, 2) for result in results)
    return Int4Matrix(values[:panels], scales[:panels], center, gain, offset[:outputs]), variances[:outputs]


def _round(
    weights: Float[Array, "inputs rows"], feedback: Float[Array, "inputs inputs"], costs: Float[Array, " inputs"]
) -> tuple[UInt8[Array, "inputs rows"], Float[Array, "blocks rows"], Float[Array, "inputs rows"]]:
    """Codes, scales, and how far each rounded weight is from what its turn asked for."""
    inputs, rows = weights.shape
    whole = inputs // BLOCK

    def round_from(errors: Array, start: Array, size: int = BLOCK) -> tuple[Array, tuple[Array, ...]]:
        own, shares, own_costs = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (weights, feedback, costs))
        targets = own + jnp.dot(shares, errors, precision=FULL)
        found = _round_block(own, targets, jax.lax.dynamic_slice_in_dim(shares, start, size, 1), own_costs)
        return jax.lax.dynamic_update_slice_in_dim(errors, found[0], start, 0), found[1:]

    errors, found = jnp.zeros_like(weights), []
    if whole:
        errors, stacked = jax.lax.scan(round_from, errors, jnp.arange(whole) * BLOCK)
        found.append([part.reshape(-1, rows) for part in stacked])
    if inputs % BLOCK:
        found.append(list(round_from(errors, jnp.int32(whole * BLOCK), HALF)[1]))
    codes, scales, residuals = (jnp.concatenate(parts) for parts in zip(*found, strict=True))
    return codes, scales, residuals


def _round_block(weights: Array, targets: Array, feedback: Array, costs: Array) -> tuple[Array, Array, Array, Array]:
    """Errors, codes, scales and residuals. Of several scales, each row keeps the one whose residuals cost least."""
    # The errors that are fed back will move each target, so only their spread is known beforehand.
    likely = jnp.maximum(jnp.sqrt(jnp.square(targets).mean(0)) / LEVELS_DEVIATION, 1e-30)

    def keep_better(best: Any, factor: Any) -> tuple[Any, None]:
        scale = (likely * factor).astype(jnp.bfloat16)[None]
        errors, codes, residuals = _round_at(scale[0].astype(jnp.float32), weights, targets, feedback)
        tried = (jnp.square(residuals * costs[:, None]).sum(0, keepdims=True), errors, codes, scale, residuals)
        return tuple(jnp.where(tried[0] >= best[0], old, new) for old, new in zip(best, tried, strict=True)), None

    worst, zeros = jnp.full_like(likely, jnp.inf)[None], jnp.zeros_like(weights)
    nothing = (worst, zeros, zeros.astype(jnp.uint8), likely.astype(jnp.bfloat16)[None], zeros)
    (_, errors, codes, scales, residuals), _ = jax.lax.scan(keep_better, nothing, _SCALE_FACTORS)
    return errors, codes, scales, residuals


def _round_at(scale: Array, weights: Array, targets: Array, feedback: Array) -> tuple[Array, Array, Array]:
    """Errors, codes and residuals, one input after another."""

    def round_input(errors: Array, index: Array) -> tuple[Array, Any]:
        target = targets[index] + jnp.dot(feedback[index], errors, precision=FULL)
        code, level = _nearest(target / scale)
        return errors.at[index].set(weights[index] - level * scale), (code, target - level * scale)

    errors, (codes, residuals) = jax.lax.scan(round_input, jnp.zeros_like(weights), jnp.arange(len(weights)))
    return errors, codes, residuals


def _nearest(x: Array) -> tuple[Array, Array]:
    code, level = jnp.zeros(x.shape, jnp.uint8), jnp.full_like(x, _LEVELS[0])
    for bound, above in zip(_BOUNDS, _LEVELS[1:], strict=True):
        code, level = code + (x > bound).astype(jnp.uint8), jnp.where(x > bound, above, level)
    return code, level
