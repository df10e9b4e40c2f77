"""One compiled step of training."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxformers.checkpoints.adapters import TASK_HEADS
from jaxformers.checkpoints.origin import Origin, set_origin
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.kernels.checks import is_traced
from jaxformers.layers.lora import Replaced, has_lora
from jaxformers.models.forward import stacks
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.weights import check_model, is_quantized, named_weights, with_weights
from jaxformers.programs.signatures import FlatModel

Weights = dict[str, Array]
Loss = Callable[[Model, Any, Any], Float[Array, ""]]
"""`loss(model, batch, key)`"""


def trainable(model: Model) -> Weights:
    """The weights that training changes, by name and in float32: all, or else LoRA's and a classifying head's."""
    check_model(model)
    weights = named_weights(model)
    if has_lora(model):
        has_task = model.head_name in TASK_HEADS
        own = {k: v for k, v in weights.items() if ".lora_" in k or (has_task and k.startswith("head."))}
        weights = own or {k: v for k, v in weights.items() if isinstance(v, Replaced)}  # An adapter of tables alone.
    elif is_quantized(model):
        raise InputError(
            f"An {model.dtype} model's weights are integers, and cannot be trained. Use jf.training.add_lora."
        )
    return {path: weight.get_value().astype(jnp.float32) for path, weight in weights.items()}


def split(model: Model) -> tuple[Weights, FlatModel]:
    """What is trained, and a model with holes in its place."""
    weights = trainable(model)
    return weights, FlatModel.of(with_weights(model, dict.fromkeys(weights)))


def with_trained(model: Model, weights: Weights) -> Model:
    model = with_weights(model, weights)
    if not has_lora(model) and hasattr(model, "origin"):
        set_origin(model, Origin())  # An adapter on these weights must not name the checkpoint as its base.
    return model


def make_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    *,
    accumulate: int = 1,
    remat: bool = False,
    compute_dtype: str = "float32",
) -> Callable[..., tuple[Model, optax.OptState, Float[Array, ""]]]:
    """A compiled `step(model, state, batch, key=None)`, which returns the next model and state, and the loss.

    A step reuses the memory of the state and the trainable weights that it is given: go on with those it returns.

    Args:
        loss: `loss(model, batch, key)`, where `batch` is any pytree of arrays.
        accumulate: Cuts the batch into this many equal parts along its first axis, and averages their gradients.
        remat: Recomputes each block in the backward pass, instead of keeping its activations.
        compute_dtype: "bfloat16" rounds the large matrices for each step. The weights themselves stay float32.
    """
    update = make_update(loss, optimizer, accumulate, remat, compute_dtype)
    compiled = compile_update(update, remat)

    def step(model: Model, state: optax.OptState, batch: Any, key: Array | None = None) -> tuple[Model, Any, Array]:
        weights, frozen = split(model)
        if model.dtype != "float32" and not has_lora(model):
            # Orbax restores into the types of the model that it is given, and would round them without a word.
            raise InputError(
                f"A step makes all the weights that it trains float32, but this model is {model.dtype}. "
                'Load it in float32 and give make_step compute_dtype="bfloat16", or use jf.training.add_lora.'
            )
        if is_traced(weights, state, batch):
            weights, state, value = update(weights, state, frozen, batch, key)
        else:
            weights, state, value = compiled(weights, state_on_mesh(state, model.mesh), frozen, batch, key)
        return with_trained(model, weights), state, value

    return step


def state_on_mesh(state: optax.OptState, mesh: Mesh | None) -> optax.OptState:
    """optax starts its counters on one device, and Orbax restores them pinned there.

    A step would refuse the pinned ones, and compile again once it had moved the others.
    """
    if mesh is None:
        return state

    def placed(leaf: Any) -> Array:
        is_on_mesh = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
        return leaf if is_on_mesh else jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(placed, state)


def make_update(
    loss: Loss, optimizer: optax.GradientTransformation, accumulate: int, remat: bool, compute_dtype: str
) -> Callable[..., tuple[Weights, optax.OptState, Array]]:
    """A step on a model that has been `split`, so that frozen weights, which other models share, are never donated."""
    check_integer("accumulate", accumulate, 1)
    check_choice("compute_dtype", compute_dtype, ("float32", "bfloat16"))
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"optimizer is a {type(optimizer).__name__}. Give one from optax, such as optax.adamw(1e-4).")

    @jax.value_and_grad
    def differentiate(weights: Weights, frozen: FlatModel, batch: Any, key: Array | None) -> Array:
        model = with_weights(frozen.model, weights)
        if compute_dtype != "float32":
            _round_matrices(model, compute_dtype)
        for stack in stacks(model).values():
            stack.remat = bool(remat)
        return loss(model, batch, key)

    def update(weights: Weights, state: Any, frozen: FlatModel, batch: Any, key: Array | None) -> tuple[Any, Any, Any]:
        on_batch = functools.partial(differentiate, weights, frozen)
        value, gradients = on_batch(batch, key) if accumulate == 1 else _mean_of_parts(on_batch, batch, key, accumulate)
        with jax.numpy_dtype_promotion("standard"):  # optax's schedules mix integers with floats.
            updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return update


def compile_update(update: Callable[..., Any], remat: bool, jit: Callable[..., Any] = jax.jit) -> Any:
    """`jit` for a function whose first arguments are the weights and the optimizer's state."""
    # On a CPU, XLA drops the barriers that hold each recomputation back, does them all early, and saves nothing.
    keeps_barriers = remat and jax.default_backend() == "cpu"
    options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if keeps_barriers else None
    return jit(update, donate_argnums=(0, 1), compiler_options=options)


def _round_matrices(model: Model, dtype: str) -> None:
    """A table that is only looked up is left alone: rounding it would save nothing."""
    products: tuple[str, ...] = ("backbone.blocks.", "decoder.blocks.", "vision.backbone.blocks.")
    if isinstance(model.head, LanguageHead):
        products += ("backbone.words." if model.head.decoder is None else "head.decoder.",)
    for path, weight in named_weights(model).items():
        value = weight.get_value()
        if path.startswith(products) and path.endswith(".weight") and not is_quantized(model) and value.ndim == 2:
            weight.set_value(value.astype(dtype))


def _mean_of_parts(function: Callable[..., Any], batch: Any, key: Array | None, count: int) -> Any:
    def cut(x: Array) -> Array:
        if x.ndim == 0 or len(x) % count:
            raise InputError(f"An array of shape {x.shape} in the batch cannot be cut into accumulate={count} parts.")
        return x.reshape(count, -1, *x.shape[1:])

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda sum_, x: sum_ + x / count, total, function(*part)), None

    parts = (jax.tree.map(cut, batch), None if key is None else jax.random.split(key, count))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(add, zeros, parts)[0]
