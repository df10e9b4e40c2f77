"""Tiles in registers, spread over a block's threads as the tensor cores want them. They have 64 rows, or a multiple."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref
from jaxtyping import Array, Float, Int, Shaped

ROWS = 64
_LAYOUT = plgpu.Layout.WGMMA
# From 0.12.1 on, JAX takes inline code to write what it is given unless it is told otherwise. An input forbids that.
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12, 1) else {}


def places(rows: int, columns: int) -> tuple[Int[Array, "rows columns"], Int[Array, "rows columns"]]:
    """Each element's row, and its column."""
    row, column = (plgpu.broadcasted_iota(jnp.int32, (rows, columns), axis, layout=_LAYOUT) for axis in (0, 1))
    return row, column


def full(shape: tuple[int, ...], value: Any, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), _LAYOUT)


def across(by_row: Shaped[Array, " rows"], columns: int) -> Shaped[Array, "rows columns"]:
    return jax.lax.broadcast_in_dim(by_row, (len(by_row), columns), (0,))


def transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


def multiply(*pairs: tuple[Any, Any]) -> Float[Array, "rows columns"]:
    """The sum of the pairs' products. A right operand lies in shared memory, and a left one may."""

    def add_up(total: Any) -> Array:
        for left, right in pairs:
            plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(add_up, plgpu.ACC((pairs[0][0].shape[0], pairs[0][1].shape[1]), jnp.float32))


def add_product(total: Float[Array, "rows columns"], left: Any, right: Any) -> Float[Array, "rows columns"]:
    """In the registers that hold `total`."""
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(total))


# Pallas has no words for the next three, so each is one instruction for every element.


def gather(flat: Any, indices: Int[Array, "rows columns"], *, in_rows: bool = False) -> Shaped[Array, "rows columns"]:
    """`flat[indices]`, which must all lie within it.

    With `in_rows`, each element's column is added to its index. The addresses of a row then share one register.
    """

    def load(ref: Any, column: Any, index: Any) -> Any:
        return memref.load(ref, [_address(index, column, in_rows)])

    return _each_element(load, flat.dtype, flat, indices)


def scatter(
    flat: Any, indices: Int[Array, "rows columns"], values: Shaped[Array, "rows columns"], *, in_rows: bool = False
) -> None:
    """`flat[indices] = values`, but for negative indices."""

    def store(ref: Any, column: Any, index: Any, value: Any) -> None:
        is_wanted = arith.cmpi(arith.CmpIPredicate.sge, index, mgpu.c(0, index.type))
        with mgpu.when(is_wanted):
            memref.store(value, ref, [_address(index, column, in_rows)])

    _each_element(store, None, flat, indices, values.astype(flat.dtype))


def pick_bytes(first: Int[Array, "*tile"], second: Int[Array, "*tile"], picks: Int[Array, "*tile"]) -> Array:
    """Each of the four lowest nibbles of `picks` names one of the words' eight bytes, from the lowest of `first`."""
    return _each_element(lambda ref, column, *words: mgpu.utils.prmt(*words), jnp.int32, None, first, second, picks)


def _address(index: Any, column: Any, in_rows: bool) -> Any:
    index = arith.index_cast(ir.IndexType.get(), index)
    return arith.addi(index, column) if in_rows else index


def _each_element(emit: Callable[..., Any], dtype: Any, ref: Any, first: Array, *others: Array) -> Any:
    """`emit(ref, column, *elements)` gives an element of `dtype`, or else writes to `ref`."""
    result = None if dtype is None else plgpu.ShapeDtypeStruct(first.shape, dtype, layout=_LAYOUT)
    is_signed = None if dtype is None else mgpu.utils.is_signed(dtype)
    access = None if ref is None else plgpu.RefType() if dtype is None else plgpu.RefType(**_READ_ONLY)

    @plgpu.inline_mgpu(arg_types=(access, *[_LAYOUT] * (1 + len(others))), return_type=result)
    def run(context: Any, ref: Any, first: Any, *others: Any) -> Any:
        elements = [iter(_elements(tile)) for tile in others]
        return first.foreach(
            lambda element, place: emit(ref, place[1], element, *map(next, elements)),
            create_array=bool(result),
            is_signed=is_signed,
        )

    return run(ref, first, *others)


def _elements(tile: Any) -> list[Any]:
    found: list[Any] = []
    tile.foreach(lambda element, _: found.append(element))
    return found
