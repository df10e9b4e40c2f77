"""Running a pass in stages: the embeddings, each block, and what reads the last hidden states.

Under a trace, blocks that are alike are traced once. Run eagerly, as by `probe`, each stage is a small program, which
such blocks share too. It returns what hooks watch, and it stops at any other hook, which so gets a concrete array. It
is then run again, and told what that hook returned. So no program holds a user's code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.kernels.backends import Implementation
from jaxformers.layers.context import Context, Hook, Watch
from jaxformers.programs.program import Program, is_eager

T = TypeVar("T")


class _Setting(NamedTuple):
    """What a stage's program knows of the context. All else is its data."""

    implementation: Implementation | None
    mesh: Mesh | None
    compute_type: str
    one_row: bool
    watched: tuple[str, ...]
    stops: tuple[str, ...]


class _Stopped(Exception):
    """Carries a point and its activation out of a stage."""


def run_stage(function: Callable[..., T], context: Context, *arguments: Any, repeats: bool = False) -> T:
    """`function(*arguments, context)`. `repeats` says that a trace will meet its like again."""
    hooks, key = context.hooks_here(), context.next_key()
    watched = tuple(point for point, hook in hooks.items() if isinstance(hook, Watch))
    stops = tuple(point for point in hooks if point not in watched)
    setting = _Setting(context.implementation, context.mesh, context.compute_type, context.one_row, watched, stops)
    if not is_eager() and (stops or not repeats):
        return function(*arguments, _context(setting, key, hooks, context.live))

    told: dict[str, Array] = {}
    while True:
        result, seen = _stage(arguments, key, context.live, told, function=function, setting=setting)
        for point, x in seen.items():
            returned = hooks[point](x)
            if point in stops:
                told[point] = returned
        if result is not None:
            return result


@Program
def _stage(
    arguments: tuple,
    key: Array | None,
    live: Array | None,
    told: dict[str, Array],
    *,
    function: Callable[..., Any],
    setting: _Setting,
) -> tuple[Any, dict[str, Array]]:
    """The result and the watched activations. Or else None, and the activation at the first stop that is not `told`."""

    def stop(point: str, x: Array) -> Array:
        if point not in told:
            raise _Stopped(point, x)
        return told[point]

    watches = {point: Watch() for point in setting.watched}
    hooks: dict[str, Any] = {**watches, **{point: functools.partial(stop, point) for point in setting.stops}}
    try:
        result = function(*arguments, _context(setting, key, hooks, live))
    except _Stopped as stopped:
        return None, dict([stopped.args])
    return result, {point: watch.value for point, watch in watches.items() if watch.value is not None}


def _context(setting: _Setting, key: Array | None, hooks: dict[str, Hook], live: Array | None) -> Context:
    return Context(setting.implementation, setting.mesh, setting.compute_type, key, hooks, live, setting.one_row)
