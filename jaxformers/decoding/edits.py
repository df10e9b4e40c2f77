"""A user's `replace=`, as an argument of the compiled programs.

Each function is traced anew for each call of `generate`, so it sees the variables as they are then. The arrays that it
closes over become data, and a program is compiled again only when the operations themselves change.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.kernels.pages import PAGE_TOKENS, PageMap
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import activation_points, run
from jaxformers.models.model import Model
from jaxformers.models.replacements import Replacement, replaced, replacements_by_name

IN_SOURCE_PASS = re.compile(r"^backbone\.|\.cross_attention\.(kv\.\w+|key|value)$")


@dataclasses.dataclass(frozen=True)
class _Operations:
    jaxpr: Any = dataclasses.field(compare=False)
    identity: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edit:
    operations: _Operations = dataclasses.field(metadata={"static": True})
    constants: list[Array]

    def __call__(self, x: Array) -> Array:
        return jax.core.eval_jaxpr(self.operations.jaxpr, self.constants, x)[0]


Edits = Mapping[str, Edit]


class Editor:
    """Makes the edits of one call, for each shape of step that the call meets."""

    def __init__(self, model: Model, widths: Mapping[str, tuple[int, ...]], replace: Any) -> None:
        self._widths = widths
        self._changes = replacements_by_name(replace, activation_points(model))
        self._made: dict[tuple, Edit] = {}
        self.sees_scores = any(map(is_by_head, self._changes))

    def step_edits(self, own: PageMap, source: PageMap | None) -> Edits:
        rows, length = own.starts.shape
        keys = len(own.table) // rows * PAGE_TOKENS  # A source's table is as long.
        names = [name for name in self._changes if source is None or not IN_SOURCE_PASS.search(name)]
        return {name: self._edit(name, rows, length, keys) for name in names}

    def source_edits(self, rows: int, length: int) -> Edits:
        return {name: self._edit(name, rows, length, length) for name in self._changes if IN_SOURCE_PASS.search(name)}

    def _edit(self, name: str, rows: int, length: int, keys: int) -> Edit:
        changes, width = self._changes[name], self._widths[name]
        length = 1 if name.startswith("head.") else length
        shape = (rows, width[0], length, keys) if is_by_head(name) else (rows, length, *width[1:])
        key = (shape, *map(id, changes))
        if key not in self._made:
            self._made[key] = _trace(name, changes, shape)
        return self._made[key]


def activation_widths(model: Model) -> dict[str, tuple[int, ...]]:
    """The shape of each activation for one token, without the batch axis."""
    widths = {}

    def record(name: str, x: Array) -> Array:
        widths[name] = x.shape[1:]
        return x

    def one_token(model: Model) -> None:
        zero = jnp.zeros((1, 1), jnp.int32)
        hooks = {name: functools.partial(record, name) for name in activation_points(model)}
        run(model, Tokens(zero, zero, zero, zero, 1), hooks=hooks)

    jax.eval_shape(one_token, model)
    return widths


def is_by_head(name: str) -> bool:
    return name.endswith((".scores", ".weights"))


def _trace(name: str, changes: Sequence[Replacement], shape: tuple[int, ...]) -> Edit:
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    traced = jax.make_jaxpr(lambda x: replaced(name, x, changes))(x)
    # Unlike a printed jaxpr, this text holds every constant that stays inside, such as a jitted function's own.
    text = (
        jax.jit(lambda constants, x: jax.core.eval_jaxpr(traced.jaxpr, constants, x)).lower(traced.consts, x).as_text()
    )
    identity = object() if "callback" in text else text
    return Edit(_Operations(traced.jaxpr, identity), [jnp.asarray(constant) for constant in traced.consts])
