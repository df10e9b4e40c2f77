"""Running kernels under a mesh, whose axis "data" splits lines and whose axis "model" splits weights.

Each kernel runs on its device's shard inside `shard_map`. So custom calls work there, and the compiler is
never left to gather a matrix. What lies between the kernels is sharded by JAX itself.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.experts import routed_linear
from jaxformers.kernels.linear import linear
from jaxformers.kernels.look_up import take_rows
from jaxformers.kernels.matrices import Weight, as_matrix
from jaxformers.layers.context import Context
from jaxformers.layers.tokens import Size

Side = Literal["outputs", "inputs", "panels"]
"""The last is the outputs of a quantized matrix, padded with spare panels until they divide."""


class Routes(NamedTuple):
    chosen: Int[Array, "batch length active"]
    """Each token's experts. -1 stands for none, which gives zeros."""
    experts: int


def axis_size(mesh: Mesh | None, axis: str) -> int:
    return 1 if mesh is None else mesh.shape.get(axis, 1)


def axis_if_even(mesh: Mesh | None, axis: str, size: Size) -> str | None:
    """`axis`, if the mesh has it and it divides `size`. Otherwise None, which replicates."""
    return axis if axis_size(mesh, axis) > 1 and size % axis_size(mesh, axis) == 0 else None


def split_side(weight: Any, sides: tuple[Side, ...], mesh: Mesh | None) -> Side | None:
    """The first of `sides` along which the matrix divides evenly: if it is quantized, into whole panels or blocks."""
    units = as_matrix(weight).split_units
    for side in sides:
        if side == "panels":
            return side if units[0] > 1 and axis_size(mesh, "model") > 1 else None
        size, unit = weight.shape[side == "inputs"], units[side == "inputs"]
        if size % unit == 0 and axis_if_even(mesh, "model", size // unit):
            return side
    return None


def matrix_spec(weight: Any, side: Side | None) -> Any:
    return as_matrix(weight).partition(*_model_axes(side))


def _model_axes(side: Side | None) -> tuple[str | None, str | None]:
    """The mesh axis over which the outputs are split, and that for the inputs."""
    return "model" if side in ("outputs", "panels") else None, "model" if side == "inputs" else None


def _spec(mesh: Mesh | None, shape: tuple[Size, ...], last: str | None = None) -> P:
    """Lines over "data", and the last axis over `last`."""
    lines = [axis_if_even(mesh, "data", shape[0]), *[None] * (len(shape) - 2)] if len(shape) > 1 else []
    return P(*lines, last)


def as_returned(mesh: Mesh | None, spec: P) -> NamedSharding | None:
    """As a program's result has it, with no None at the end. JAX compiles again for any other spelling."""
    axes = list(spec)
    while axes and axes[-1] is None:
        axes.pop()
    return NamedSharding(mesh, P(*axes)) if mesh else None


def on_shards(function: Callable[..., Any], mesh: Mesh | None, inputs: tuple, output: Any) -> Callable[..., Any]:
    # Custom calls cannot say how their results vary over the mesh, so that check is off.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=output, check_vma=False) if mesh else function


def product(
    x: Array,
    weight: Weight,
    bias: Array | None,
    activation: str,
    sides: tuple[Side, ...],
    context: Context,
    residual: Array | None = None,
    dtype: str = "float32",
) -> Array:
    mesh, run = context.mesh, functools.partial(linear, live=context.live, implementation=context.implementation)
    if mesh is None:
        return run(x, weight, bias, residual, activation=activation, dtype=dtype)
    if residual is not None:
        return (residual + product(x, weight, bias, activation, sides, context)).astype(dtype)
    side = split_side(weight, sides, mesh)
    outputs, inputs = _model_axes(side)
    if side == "panels":
        padded = as_matrix(weight).with_padding_as_outputs()
        bias = None if bias is None else jnp.pad(bias, (0, padded.shape[0] - len(bias)))
        return product(x, padded, bias, activation, ("outputs",), context, dtype=dtype)[..., : weight.shape[0]]

    def on_shard(x: Array, weight: Weight, bias: Array | None) -> Array:
        if side != "inputs":
            return run(x, weight, bias, activation=activation, dtype=dtype)
        weight = as_matrix(weight).as_summand(axis_size(mesh, "model"))
        total = jax.lax.psum(run(x, weight), "model")
        total = total if bias is None else total + jnp.broadcast_to(bias, total.shape)
        return ACTIVATIONS[activation](total).astype(dtype)

    specs = (_spec(mesh, x.shape, inputs), matrix_spec(weight, side), P(outputs))
    return on_shards(on_shard, mesh, specs, _spec(mesh, x.shape, outputs))(x, weight, bias)


def routed_product(x: Array, weight: Weight, routes: Routes, sides: tuple[Side, ...], context: Context) -> Array:
    """Under a mesh, each device holds some of the experts whole, and runs them on the tokens that chose them."""
    mesh, side = context.mesh, split_side(weight, sides, context.mesh)
    count = routes.experts // (axis_size(mesh, "model") if side else 1)

    def on_shard(x: Array, weight: Weight, chosen: Array) -> Array:
        own = chosen - jax.lax.axis_index("model") * count if side else chosen
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        y = routed_linear(
            rows, weight, own.reshape(rows.shape[0], -1), count=count, implementation=context.implementation
        )
        y = y.reshape(*chosen.shape, y.shape[-1])
        return jax.lax.psum(y, "model") if side else y

    lines = P(axis_if_even(mesh, "data", x.shape[0]))
    return on_shards(on_shard, mesh, (lines, matrix_spec(weight, side), lines), lines)(x, weight, routes.chosen)


def look_up(table: Weight, ids: Array, sides: tuple[Side, ...], context: Context) -> Array:
    mesh, take_any = context.mesh, functools.partial(take_rows, implementation=context.implementation)

    def take_own_rows(table: Weight, ids: Array) -> Array:
        own = ids - jax.lax.axis_index("model") * table.shape[0]
        is_here = (own >= 0) & (own < table.shape[0])
        return jax.lax.psum(jnp.where(is_here[..., None], take_any(table, own), 0), "model")

    side = split_side(table, sides, mesh)
    if side == "panels":
        ids = jnp.clip(ids, 0, table.shape[0] - 1)
        table = as_matrix(table).with_padding_as_outputs()
    rows = _spec(mesh, (*ids.shape, 1), _model_axes(side)[1])
    take = take_own_rows if side == "panels" else take_any
    return on_shards(take, mesh, (matrix_spec(table, side), P(*rows[:-1])), rows)(table, ids)


def by_lines(norm: Callable[..., Array], mesh: Mesh | None, x: Array) -> Callable[..., Array]:
    """For `norm(x, scale, bias, residual)`."""
    lines = _spec(mesh, x.shape)
    return on_shards(norm, mesh, (lines, P(), P(), lines), lines)


def heads_spec(mesh: Mesh | None, lines: Size) -> P:
    """For queries, keys, values and the cache: [lines, tokens, heads, depth]."""
    return P(axis_if_even(mesh, "data", lines), None, "model" if axis_size(mesh, "model") > 1 else None)


def pages_spec(mesh: Mesh | None) -> P:
    """For the pool of pages and its scales: [pages, layers, tokens, heads, ...]."""
    data, model = (axis if axis_size(mesh, axis) > 1 else None for axis in ("data", "model"))
    return P(data, None, None, model)


def states_spec(mesh: Mesh | None) -> P:
    """For the pool of recurrent states: [slots, layers, heads, size]."""
    data, _, _, model = pages_spec(mesh)
    return P(data, None, model)


def by_heads(function: Callable[..., Any], mesh: Mesh | None, lines: Size, tables: int = 0) -> Callable[..., Any]:
    """For `function(arrays by head, arrays by line, *tables)`, whose results are by head. A table has a row a head."""
    heads = heads_spec(mesh, lines)
    return on_shards(function, mesh, (heads, P(heads[0]), *[P(heads[2])] * tables), heads)
