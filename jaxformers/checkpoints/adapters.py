"""Putting LoRA adapters into a model, listing what they change, and merging them. Every format shares this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxformers.checkpoints.origin import Origin, set_origin
from jaxformers.errors import InputError
from jaxformers.kernels.matrices import Matrix
from jaxformers.layers.context import module_name
from jaxformers.layers.linear import Embedding, Linear
from jaxformers.layers.lora import LoraLinear, LoraSpec, Replaced
from jaxformers.models.config import with_tying
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.placement import on_mesh
from jaxformers.models.weights import copy_model, in_storage_dtype, is_quantized, named_weights

# These are new, or small and specific to their task, so they go with the adapters.
TASK_HEADS = ("sequence-classification", "token-classification", "question-answering", "image-classification")
WORDS, OUTPUT_TABLE = "backbone.words.weight", "head.decoder.weight"
SAME_HEAD = "Load the model with the head, labels and vocabulary that it was trained with."


class Adapter(NamedTuple):
    down: Any
    up: Any
    spec: LoraSpec
    gain: Any = None


def layers_of(model: Model, kind: type) -> dict[str, Any]:
    return {module_name(path): module for path, module in nnx.iter_modules(model) if isinstance(module, kind)}


def task_weights(model: Model) -> list[str]:
    """A classifying head's, and those of the pooler that it reads, which `jf.load` may have drawn at random."""
    owners: tuple[str, ...] = ("head.",) if model.head_name in TASK_HEADS else ()
    if model.head_name == "sequence-classification" and model.head.reads == "pooler":
        owners += ("backbone.pooler.",)
    return [path for path in named_weights(model) if path.startswith(owners) and ".lora_" not in path]


def whole_weights(model: Model) -> dict[str, jax.Array]:
    """The weights that are saved whole beside the adapters."""
    weights = named_weights(model)
    paths = task_weights(model) + [path for path, weight in weights.items() if isinstance(weight, Replaced)]
    for path in paths:
        if isinstance(weights[path].get_value(), Matrix):
            raise InputError(f"The adapter replaces {path}, which is now {model.dtype}. Save it from a float model.")
    return {path: weights[path].get_value().astype(jnp.float32) for path in paths}


def with_adapters(model: Model, adapters: Mapping[str, Adapter], whole: Mapping[str, Any]) -> Model:
    """A copy of `model` with `adapters` beside the products of those names, and the `whole` weights replaced."""
    model = copy_model(model)
    if model.head_name in TASK_HEADS:
        # A step reuses the memory of what it trains, which must not be the head of the model that was given.
        # It is trained in float32, and Orbax would round it to a narrower type when it restores into such a model.
        model.head = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), model.head)
    if OUTPUT_TABLE in whole and has_tied_head(model):
        _untie(model)
    modules, weights, usual = layers_of(model, nnx.Module), named_weights(model), task_weights(model)
    for path, value in whole.items():
        held = weights[path].get_value() if path in weights else None
        if held is None or value.shape != held.shape:
            here = "absent" if held is None else held.shape
            raise InputError(f"{path} is {value.shape} there and {here} here. {SAME_HEAD}")
        check_replaceable(path, held)
        if path in usual:
            _put(modules, path, nnx.Param(jnp.array(value, jnp.float32)))
        else:
            _put(modules, path, Replaced(jnp.array(in_storage_dtype(path, value, str(held.dtype)))))
    for path, (down, up, spec, gain) in adapters.items():
        if not isinstance(layer := modules.get(path), Linear):
            raise InputError(f"There is no product {path} here.")
        (outputs, inputs), rank = layer.weight.get_value().shape, sum(spec.ranks)
        if (down.shape, up.shape) != (wanted := ((rank, inputs), (outputs, rank))):
            raise InputError(f"The adapter of {path} is {down.shape, up.shape} there and {wanted} here.")
        if gain is not None and (gain.shape != (outputs,) or layer.experts):
            raise InputError(f"The DoRA lengths of {path} do not fit it.")
        down, up, gain = jax.tree.map(lambda part: jnp.array(part, jnp.float32), (down, up, gain))
        _put(modules, path, LoraLinear(layer, down, up, spec, gain))
    return on_mesh(model, model.mesh)


def check_replaceable(path: str, held: Any) -> None:
    if isinstance(held, Matrix):
        raise InputError(f"It replaces {path}, which is quantized here. Put it on the float model, and quantize that.")


def has_tied_head(model: Model) -> bool:
    return isinstance(model.head, LanguageHead) and model.head.decoder is None


def _untie(model: Model) -> None:
    words = model.backbone.words.weight.get_value()
    table = Embedding(*words.shape)
    table.weight.set_value(words)
    model.config, model.head.decoder = with_tying(model.config, False), nnx.data(table)


def merged(model: Model) -> Model:
    """A plain model with the adapters added into its matrices."""
    if is_quantized(model):
        raise InputError(
            f"LoRA cannot be merged into {model.dtype} weights. Use save_lora, then load_lora on the float model, "
            "then merge_lora and jf.quantize."
        )
    model = copy_model(model)
    modules = layers_of(model, nnx.Module)
    for path, weight in named_weights(model).items():
        if isinstance(weight, Replaced):
            _put(modules, path, nnx.Param(weight.get_value()))
    for path, layer in layers_of(model, LoraLinear).items():
        plain, dtype = layer.merged(), str(layer.weight.get_value().dtype)
        plain.weight.set_value(in_storage_dtype(f"{path}.weight", plain.weight.get_value(), dtype))
        _put(modules, path, plain)
    set_origin(model, Origin())  # It is no longer the model that was loaded.
    return on_mesh(model, model.mesh)


def _put(modules: Mapping[str, nnx.Module], path: str, value: nnx.Module | nnx.Param) -> None:
    parent, _, name = path.rpartition(".")
    setattr(modules[parent], name, value)
