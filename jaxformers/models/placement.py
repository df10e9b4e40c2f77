"""Placing a model's weights on a mesh."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxformers.errors import InputError
from jaxformers.kernels.matrices import as_matrix
from jaxformers.layers.context import automatic, module_name
from jaxformers.layers.sharding import Side, axis_size, matrix_spec, split_side
from jaxformers.layers.specs import ExpertsSpec
from jaxformers.models.config import Config
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import Unread, copy_model, named_weights


def check_mesh(mesh: Any, config: Config) -> None:
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh must come from jax.make_mesh or jax.sharding.Mesh, not be a {type(mesh).__name__}.")
    if not {"data", "model"} & set(mesh.axis_names):
        raise InputError(f'The mesh has the axes {mesh.axis_names}. Name one "data" or "model".')
    ways = axis_size(mesh, "model")
    for block in (block for stack in ARCHITECTURES[config.model_type].stacks(config) for block in stack.blocks):
        counts = {"attention heads" if block.mixer.kv_heads == block.mixer.heads else "key heads": block.mixer.kv_heads}
        if isinstance(block.feed_forward, ExpertsSpec):
            counts["experts"] = block.feed_forward.count
        for kind, count in counts.items():
            if count % ways:
                raise InputError(
                    f'The model has {count} {kind}, which the mesh\'s "model" axis of {ways} '
                    "does not divide. Give that axis a size that does."
                )


def placer(model: Model) -> Callable[[str, Any], Any]:
    """`place(path, value)`, which gives each device of the model's mesh only its shard of a weight."""
    if (mesh := model.mesh) is None:
        return lambda path, value: jax.device_put(value)
    sides: dict[str, tuple[Side, ...]] = {
        module_name((*path, "weight")): getattr(module, "sides", ()) for path, module in nnx.iter_modules(model)
    }

    def place(path: str, value: Any) -> Any:
        specs = P()
        if len(value.shape) == 2:
            side = split_side(value, sides.get(path, ()), mesh)
            value = as_matrix(value).padded_for(axis_size(mesh, "model") if side == "panels" else 1)
            specs = matrix_spec(value, side)
        return jax.device_put(value, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    return place


def on_mesh(model: Model, mesh: Mesh | None) -> Model:
    """`model` on `mesh`. Weights that already lie where they should are not copied."""
    if mesh is None:
        return model
    check_mesh(mesh, model.config)
    placed = copy_model(model)
    placed.mesh = mesh
    place = placer(placed)
    for path, weight in named_weights(placed).items():
        if not isinstance(weight.get_value(), Unread):
            weight.set_value(place(path, weight.get_value()))
    return placed


def with_mesh(model: Model, mesh: Mesh | None = None) -> Model:
    """`model` on `mesh`, or on its own, with the automatic axes that our compiled programs are written for."""
    if mesh is not None:
        check_mesh(mesh, model.config)
    return on_mesh(model, automatic(mesh or model.mesh))


def own_mesh(model: Model) -> contextlib.AbstractContextManager:
    """Around a call of our compiled programs, which must not see a mesh that the caller has set."""
    return jax.set_mesh(model.mesh) if model.mesh else contextlib.nullcontext()
