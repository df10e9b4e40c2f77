"""Adding LoRA to a model, saving it alone, and merging it."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxformers.errors import CheckpointError, InputError, check_integer, check_number
from jaxformers.hub.sources import Source
from jaxformers.layers.context import module_name
from jaxformers.layers.linear import Linear
from jaxformers.layers.lora import LoraLinear, has_lora
from jaxformers.models.model import Model
from jaxformers.models.patterns import matching
from jaxformers.models.placement import on_mesh
from jaxformers.models.weights import (
    check_key,
    check_model,
    copy_model,
    in_storage_dtype,
    is_quantized,
    named_weights,
    with_weights,
)
from jaxformers.records.atomic import check_file_target
from jaxformers.training.step import trainable
from jaxformers.training.storage import read_tensors, write_tensors

_FORMAT = "jaxformers-lora-1"


def add_lora(
    model: Model, *, key: Array, rank: int = 8, alpha: float | None = None, layers: str | Iterable[str] = "blocks.*"
) -> Model:
    """A model with the same outputs, in which training changes only low-rank adapters and a classifying head.

    Args:
        alpha: An adapter's product is multiplied by `alpha / rank`. The default is twice the rank.
        layers: The ends of layers' names, with `*` for anything: "attention.qkv", "blocks.5.*".
    """
    _check_plain(model)
    check_key(key)
    rank = check_integer("rank", rank, 1, model.config.hidden_size)
    scale = 2.0 if alpha is None else check_number("alpha", alpha, above=0) / rank
    # A step reuses the memory of what it trains, which must not be the head of the model that was given.
    model = copy_model(model)
    model.head = jax.tree.map(jnp.copy, model.head)
    linears = _layers(model, Linear)
    chosen = matching(layers, [path for path in linears if not path.startswith("head.")], "linear layer")
    if not chosen:
        raise InputError('layers is empty. Name some, such as "attention.qkv".')
    for index, path in enumerate(sorted(chosen)):
        outputs, inputs = linears[path].weight.get_value().shape
        down = jax.random.uniform(jax.random.fold_in(key, index), (rank, inputs), jnp.float32, -1, 1) * inputs**-0.5
        _replace(model, path, LoraLinear(linears[path], down, jnp.zeros((outputs, rank), jnp.float32), scale))
    return on_mesh(model, model.mesh)


def merge_lora(model: Model) -> Model:
    """A plain model with the adapters added into its matrices, ready to save or export."""
    _check_adapted(model)
    if is_quantized(model):
        raise InputError(
            f"LoRA cannot be merged into {model.dtype} weights. Use save_lora, then load_lora on the float model, "
            "then merge_lora and jf.quantize."
        )
    model = copy_model(model)
    for path, layer in _layers(model, LoraLinear).items():
        merged, dtype = layer.merged(), str(layer.weight.get_value().dtype)
        merged.weight.set_value(in_storage_dtype(f"{path}.weight", merged.weight.get_value(), dtype))
        _replace(model, path, merged)
    return on_mesh(model, model.mesh)


def save_lora(model: Model, path: Source, *, overwrite: bool = False) -> None:
    """Write only what training changed, the adapters and a classifying head, to one safetensors file."""
    _check_adapted(model)
    scale = next(iter(_layers(model, LoraLinear).values())).scale
    write_tensors(check_file_target(path, overwrite=overwrite), _FORMAT, _adapted_weights(model), {"scale": scale})


def load_lora(model: Model, path: Source) -> Model:
    """`model` with the adapters and head from `save_lora`. It must be the one they were trained on, in any dtype."""
    _check_plain(model)
    tensors, notes = read_tensors(path, _FORMAT)
    downs = {name.removesuffix(".lora_down"): x for name, x in tensors.items() if name.endswith(".lora_down")}
    try:
        rank = len(next(iter(downs.values()), ()))
        alpha = check_number("scale", notes.get("scale"), above=0) * rank
        model = add_lora(model, key=jax.random.key(0), rank=rank, alpha=alpha, layers=list(downs))
    except InputError as error:
        raise CheckpointError(f"{path} does not fit this model. {error}") from None
    wanted, held = ({name: x.shape for name, x in one.items()} for one in (_adapted_weights(model), tensors))
    for name in sorted(wanted | held):
        if wanted.get(name) != held.get(name):
            raise CheckpointError(
                f"{path} does not fit this model: {name} is {held.get(name, 'absent')} there and "
                f"{wanted.get(name, 'absent')} here. Load the model with the head and labels that it was trained with."
            )
    return on_mesh(with_weights(model, {name: jnp.array(value) for name, value in tensors.items()}), model.mesh)


def _adapted_weights(model: Model) -> dict[str, Array]:
    """What is trained, and the pooler that a classifier reads, which `jf.load` may have drawn at random."""
    weights = trainable(model)
    if model.head_name == "sequence-classification" and model.head.reads == "pooler":
        weights |= {k: v.get_value() for k, v in named_weights(model).items() if k.startswith("backbone.pooler.")}
    return weights


def _layers(model: Model, kind: type) -> dict[str, Any]:
    return {module_name(path): module for path, module in nnx.iter_modules(model) if isinstance(module, kind)}


def _replace(model: Model, path: str, layer: Linear) -> None:
    parent, _, name = path.rpartition(".")
    setattr(_layers(model, nnx.Module)[parent], name, layer)


def _check_plain(model: Model) -> None:
    check_model(model)
    if has_lora(model):
        raise InputError("This model has LoRA already. Use merge_lora first, or start from the model without it.")


def _check_adapted(model: Model) -> None:
    check_model(model)
    if not has_lora(model):
        raise InputError("This model has no LoRA. Use add_lora or load_lora first.")
