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

from jaxformers.layers.context import Hook
from jaxformers.layers.tokens import Tokens
from jaxformers.models.forward import activation_points, run
from jaxformers.models.model import Model
from jaxformers.models.replacements import Replacement, replaced, replacements_by_name

_IN_SOURCE_PASS = re.compile(r"^backbone\.|\.cross_attention\.(kv\.\w+|key|value)$")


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


def over_beams(edits: Edits) -> dict[str, Hook]:
    """For a step, in which a line's tokens are its beams. An edit sees each beam as a row of one token."""

    def hook(edit: Edit, by_head: bool, x: Array) -> Array:
        x = x.swapaxes(1, 2) if by_head else x
        rows = jnp.expand_dims(jax.lax.collapse(x, 0, 2), 2 if by_head else 1)
        edited = edit(rows).reshape(x.shape)
        return edited.swapaxes(1, 2) if by_head else edited

    return {name: functools.partial(hook, edit, _is_by_head(name)) for name, edit in edits.items()}


class Editor:
    """Makes the edits of one call, for each shape of batch that the call meets."""

    def __init__(self, model: Model, widths: Mapping[str, tuple[int, ...]], replace: Any) -> None:
        self._widths = widths
        self._changes = replacements_by_name(replace, activation_points(model))
        self._made: dict[tuple, Edit] = {}

    def edits(self, rows: int, length: int, keys: int, source_keys: int | None = None) -> Edits:
        """With `source_keys`, for an encoder-decoder's step."""
        return {
            name: self._edit(name, rows, length, source_keys if source_keys and ".cross_attention." in name else keys)
            for name in self._changes
            if source_keys is None or not _IN_SOURCE_PASS.search(name)
        }

    def source_edits(self, rows: int, length: int) -> Edits:
        return {name: self._edit(name, rows, length, length) for name in self._changes if _IN_SOURCE_PASS.search(name)}

    def _edit(self, name: str, rows: int, length: int, keys: int) -> Edit:
        changes, width = self._changes[name], self._widths[name]
        length = 1 if name.startswith("head.") else length
        shape = (rows, width[0], length, keys) if _is_by_head(name) else (rows, length, *width[1:])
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


def _is_by_head(name: str) -> bool:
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
