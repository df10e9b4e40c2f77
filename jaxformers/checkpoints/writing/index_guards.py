"""Spelling out what StableHLO promises for an index out of range, since IREE reads and writes past the array instead.

The forward pass relies on both promises: a gather clamps such an index, and a scatter drops its update.
"""

from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo


def guard_indices(module: Any) -> None:
    guards = {"stablehlo.gather": _clamp, "stablehlo.scatter": _drop}
    found = []

    def note(op: Any) -> Any:
        if op.name in guards:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for op in found:
        with module.context, op.location, ir.InsertionPoint(op):
            guards[op.name](op)


def _clamp(gather: Any) -> None:
    table, indices = gather.operands
    axes = hlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"]).start_index_map
    sizes = list(gather.attributes["slice_sizes"])
    last = [table.type.shape[axis] - sizes[axis] for axis in axes]
    gather.operands[1] = hlo.clamp(_like(indices, [0] * len(axes)), indices, _like(indices, last))


def _drop(scatter: Any) -> None:
    """The target gains a spare place along each indexed axis, which takes the dropped updates and is then cut off."""
    target, indices, _ = scatter.operands
    axes = hlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    indexed, shape = axes.scattered_dims_to_operand_dims, target.type.shape
    zeros, spare = _like(indices, [0] * len(indexed)), _like(indices, [shape[axis] for axis in indexed])
    is_negative = hlo.compare(indices, zeros, hlo.ComparisonDirectionAttr.get("LT"))
    scatter.operands[1] = hlo.select(is_negative, spare, hlo.minimum(indices, spare))

    none = [0] * len(shape)
    added = [int(axis in indexed and axis in axes.inserted_window_dims) for axis in range(len(shape))]
    zero = hlo.convert(ir.RankedTensorType.get([], target.type.element_type), _constant(0))
    scatter.operands[0] = padded = hlo.pad(target, zero, none, added, none)
    scatter.attributes["unique_indices"] = scatter.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)

    (result,) = scatter.results
    result.set_type(padded.type)
    cut = hlo.slice(result, none, shape, [1] * len(shape))
    cut.owner.move_after(scatter)
    result.replace_all_uses_except(cut, cut.owner.operation)


def _like(indices: Any, values: list[int]) -> Any:
    """One value for each part of an index, which JAX lays along the last axis."""
    parts = hlo.convert(ir.RankedTensorType.get([len(values)], indices.type.element_type), _constant(values))
    return hlo.broadcast_in_dim(indices.type, parts, [indices.type.rank - 1])


def _constant(values: Any) -> Any:
    array: Any = np.array(values, np.int32)
    return hlo.constant(ir.DenseElementsAttr.get(array))
