"""Running a pass in stages: the embeddings, each block, and what reads the last hidden states.

Under a trace, blocks that are alike are traced once. Run eagerly, as by `probe`, each stage is a small program, which
such blocks share too. It returns what hooks watch, and it stops at any other hook, which so gets a concrete array. It
is then run again, and told what that hook returned. So no program holds a user's code.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.compute_type import ComputeTypes
from jaxformers.layers.context import Context, Draws, Watch
from jaxformers.programs.program import Program, is_eager

T = TypeVar("T")


class _Setting(NamedTuple):
    """What a stage's program knows of the context. All else is its data."""

    implementation: Implementation | None
    mesh: Mesh | None
    types: ComputeTypes
    one_row: bool
    watched: tuple[str, ...]
    stops: tuple[str, ...]


class _Stopped(Exception):
    """Carries a point and its activation out of a stage."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Drawn:
    count: int


def run_stage(function: Callable[..., T], context: Context, *arguments: Any, repeats: bool = False) -> T:
    """`function(*arguments, context)`. `repeats` says that a trace will meet its like again."""
    hooks, draws = context.hooks_here(), context.draws
    watched = tuple(point for point, hook in hooks.items() if isinstance(hook, Watch))
    stops = tuple(point for point in hooks if point not in watched)
    if not is_eager() and (stops or not repeats):
        return function(*arguments, context)

    setting = _Setting(context.implementation, context.mesh, context.types, context.one_row, watched, stops)
    dropout = None if draws is None else (draws.key, np.uint32(draws.count))
    result, told = None, dict[str, Array]()
    while result is None:
        result, seen, drawn = _stage(arguments, dropout, context.live, told, function=function, setting=setting)
        told |= {point: hooks[point](x) for point, x in seen.items()}
    if draws is not None:
        draws.count += drawn.count
    return result


@Program
def _stage(
    arguments: tuple,
    dropout: tuple[Array, Array] | None,
    live: Array | None,
    told: dict[str, Array],
    *,
    function: Callable[..., Any],
    setting: _Setting,
) -> tuple[Any, dict[str, Array], _Drawn]:
    """The result, or None if a stop that is not `told` came first. Then the activations that are not yet in `told`."""

    def stop(point: str, x: Array) -> Array:
        if point not in told:
            raise _Stopped(point, x)
        return told[point]

    watches = {point: Watch() for point in setting.watched}
    hooks: dict[str, Any] = {**watches, **{point: functools.partial(stop, point) for point in setting.stops}}
    context = Context(setting.implementation, setting.mesh, setting.types, None, hooks, live, setting.one_row)
    context.draws = None if dropout is None else Draws(*dropout)
    try:
        result, seen = function(*arguments, context), {}
    except _Stopped as stopped:
        result, seen = None, dict([stopped.args])
    seen |= {point: watch.value for point, watch in watches.items() if watch.value is not None and point not in told}
    return result, seen, _Drawn(0 if context.draws is None else context.draws.count)
