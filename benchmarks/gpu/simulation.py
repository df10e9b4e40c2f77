"""Standing in for a Hopper card, so that its code can be traced, lowered and interpreted on a CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxformers.kernels.gpu import cards, tiles

HOPPER = cards.Card("Simulated Hopper", 9)


@contextlib.contextmanager
def pretend_card(card: cards.Card = HOPPER) -> Iterator[None]:
    """Choose kernels as on `card`. cuDNN cannot run without one, so XLA's form of its call stands in."""
    attend = jax.nn.dot_product_attention

    def stand_in(*operands: jax.Array, **options: Any) -> jax.Array:
        with jax.named_scope("cudnn_stand_in"), jax.numpy_dtype_promotion("standard"):
            # On a CPU, XLA's form has no product in float16.
            wide = [x.astype("float32") if x.dtype == "float16" else x for x in operands]
            if (mask := options.pop("mask", None)) is not None:  # cuDNN adds it, and so hides no NaN.
                options["bias"] = jnp.where(mask, 0.0, -(2.0**41))
            return attend(*wide, **options | {"implementation": "xla"}).astype(operands[0].dtype)

    # A traced function remembers the kernels that were chosen for it.
    jax.clear_caches()
    try:
        with mock.patch.object(cards, "card", lambda: card), mock.patch("jax.nn.dot_product_attention", stand_in):
            yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def interpreter() -> Iterator[None]:
    """Run Pallas kernels on the CPU. Memory that they never wrote, or past an array's end, reads as NaN.

    JAX's interpreter knows neither layouts nor inline code, so plain operations of the same meaning stand in for those.
    """
    # The oldest supported JAX has no public name for these.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode

    with (
        force_gpu_interpret_mode(InterpretGPUParams(out_of_bounds_reads="uninitialized")),
        mock.patch.multiple(
            tiles, gather=_gather, scatter=_scatter, pick_bytes=_pick_bytes, transposed=lambda ref: ref[...].T
        ),
        mock.patch.object(tiles, "add_product", lambda total, *operands: total + tiles.multiply(operands)),
        mock.patch.multiple(
            plgpu,
            layout_cast=lambda x, layout: x,
            broadcasted_iota=lambda *arguments, layout: jax.lax.broadcasted_iota(*arguments),
            wgmma=_wgmma,
        ),
    ):
        yield


_real_wgmma = plgpu.wgmma


def _wgmma(total: Any, *operands: Any) -> None:
    def from_shared_memory(*refs: Any) -> None:
        for ref, operand in zip(refs, operands, strict=True):
            ref[...] = operand[...]
        _real_wgmma(total, *refs)

    pl.run_scoped(from_shared_memory, *(plgpu.SMEM(operand.shape, operand.dtype) for operand in operands))


def _addresses(indices: jax.Array, in_rows: bool) -> jax.Array:
    return jnp.where(indices < 0, -1, indices + jax.lax.broadcasted_iota(jnp.int32, indices.shape, 1) * int(in_rows))


def _gather(flat: Any, indices: jax.Array, *, in_rows: bool = False) -> jax.Array:
    """An index outside gives NaN, or the lowest integer."""
    return flat[...].at[_addresses(indices, in_rows)].get(mode="fill", wrap_negative_indices=False)


def _scatter(flat: Any, indices: jax.Array, values: jax.Array, *, in_rows: bool = False) -> None:
    """An index past the end spoils everything."""
    indices = _addresses(indices, in_rows)
    written = flat[...].at[indices].set(values.astype(flat.dtype), mode="drop", wrap_negative_indices=False)
    flat[...] = jnp.where(indices.max() < flat.shape[0], written, jnp.nan)


def _pick_bytes(first: jax.Array, second: jax.Array, picks: jax.Array) -> jax.Array:
    """PTX's `prmt`. With the high bit of its nibble set, a byte is filled with its sign."""
    result = jnp.zeros_like(first)
    for place in range(4):
        pick = picks >> 4 * place
        byte = jnp.where(pick & 4 > 0, second, first) >> 8 * (pick & 3) & 255
        result |= jnp.where(pick & 8 > 0, (byte >> 7) * 255, byte) << 8 * place
    return result
