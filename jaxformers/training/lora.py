"""Adding LoRA to a model, saving and loading it alone, and merging it."""

import os
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxformers.checkpoints.adapters import Adapter, layers_of, merged, with_adapters
from jaxformers.checkpoints.reading.loading import model_stage
from jaxformers.checkpoints.reading.peft.applying import with_peft
from jaxformers.checkpoints.reading.peft.files import open_adapter
from jaxformers.checkpoints.reading.peft.settings import check_dropout
from jaxformers.checkpoints.writing.to_peft import write_peft
from jaxformers.errors import InputError, check_choice, check_integer, check_number
from jaxformers.hub.adapters import ADAPTER_CONFIG
from jaxformers.hub.sources import Source, open_source
from jaxformers.layers.linear import Linear
from jaxformers.layers.lora import LoraSpec, has_lora
from jaxformers.models.model import Model
from jaxformers.models.patterns import matching
from jaxformers.models.weights import check_key, check_model
from jaxformers.records.atomic import atomic_folder, check_file_target
from jaxformers.training.lora_files import with_lora_file, write_lora_file

_MODEL_FILES = ("config.json", "jaxformers.json", "modules.json")


def add_lora(
    model: Model,
    *,
    key: Array,
    rank: int = 8,
    alpha: float | None = None,
    layers: str | Iterable[str] = "blocks.*",
    dropout: float = 0.0,
) -> Model:
    """A model with the same outputs, in which training changes only low-rank adapters and a classifying head.

    Args:
        alpha: An adapter's product is multiplied by `alpha / rank`. The default is twice the rank.
        layers: The ends of layers' names, with `*` for anything: "attention.qkv", "blocks.5.*".
        dropout: The share of an adapter's inputs that training drops. The product beside it sees them all.
    """
    _check_plain(model)
    check_key(key)
    rank = check_integer("rank", rank, 1, model.config.hidden_size)
    scale = 2.0 if alpha is None else check_number("alpha", alpha, above=0) / rank
    spec = LoraSpec((rank,), (scale,), check_dropout("dropout", dropout))
    linears = layers_of(model, Linear)
    paths = [path for path, layer in linears.items() if not (path.startswith(("head.", "vision.head.")) or layer.exact)]
    chosen = matching(layers, paths, "linear layer")
    if not chosen:
        raise InputError('layers is empty. Name some, such as "attention.qkv".')
    adapters = {}
    for index, path in enumerate(sorted(chosen)):
        outputs, inputs = linears[path].weight.get_value().shape
        down = jax.random.uniform(jax.random.fold_in(key, index), (rank, inputs), jnp.float32, -1, 1) * inputs**-0.5
        adapters[path] = Adapter(down, jnp.zeros((outputs, rank), jnp.float32), spec)
    return with_adapters(model, adapters, {})


def merge_lora(model: Model) -> Model:
    """A plain model with the adapters added into its matrices, ready to save or export."""
    _check_adapted(model)
    return merged(model)


def save_lora(model: Model, path: Source, *, overwrite: bool = False, format: str = "jaxformers") -> None:
    """Write only what differs from the base model: the adapters, and a classifying head.

    Args:
        format: "jaxformers", one safetensors file, or "peft", a folder that peft and `jf.load` open.
    """
    _check_adapted(model)
    check_choice("format", format, ("jaxformers", "peft"))
    if format == "jaxformers":
        write_lora_file(model, check_file_target(path, overwrite=overwrite))
        return
    if any(Path(path, name).expanduser().is_file() for name in _MODEL_FILES):
        raise InputError(f"{path} holds a model, which an adapter never replaces. Choose another folder.")
    with atomic_folder(path, overwrite=overwrite) as draft:
        write_peft(model, draft)


def load_lora(model: Model, path: Source) -> Model:
    """`model` with stored adapters and their head. It must be the one they were trained on, in any dtype.

    Args:
        path: A file from `save_lora`, or a PEFT adapter's folder or Hugging Face name.
    """
    _check_plain(model)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected an adapter's file, folder or Hugging Face name, not {type(path).__name__}.")
    local = Path(path).expanduser()
    if local.is_file() and local.name.startswith("adapter_") and local.with_name(ADAPTER_CONFIG).is_file():
        raise InputError(f"{path} is one file of a PEFT adapter. Give its folder: {local.parent}")
    if local.is_file() or (local.suffix == ".safetensors" and not local.is_dir()):
        return with_lora_file(model, path)
    files = open_source(path)
    return with_peft(model, open_adapter(files, model_stage(files).prefix))


def _check_plain(model: Model) -> None:
    check_model(model)
    if has_lora(model):
        raise InputError("This model has LoRA already. Use merge_lora first, or start from the model without it.")


def _check_adapted(model: Model) -> None:
    check_model(model)
    if not has_lora(model):
        raise InputError("This model has no LoRA. Use add_lora or load_lora first.")
