"""jaxformers' own folder: `jf.save`, and reading it back. docs/precision.md describes the format."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxformers.checkpoints.assembly import Checkpoint, read_config
from jaxformers.checkpoints.filling import refuse_mismatches
from jaxformers.checkpoints.tensors import Tensor, read_safetensors, write_safetensors
from jaxformers.files.atomic import atomic_folder
from jaxformers.files.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.files.sources import ModelFiles, Source
from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.int8 import BLOCK, Int8Matrix, to_int8
from jaxformers.layers.lora import has_lora
from jaxformers.layers.pooling import POOLINGS
from jaxformers.models.config import Config
from jaxformers.models.embedding import Dense, Normalize, Recipe
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import DTYPES, check_model, named_weights
from jaxformers.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "jaxformers.json"
_WEIGHTS = "weights.safetensors"
_INT8_PARTS = tuple(field.name for field in dataclasses.fields(Int8Matrix))


def save(model: Model, folder: Source, *, tokenizer: Tokenizer | None = None, overwrite: bool = False) -> None:
    """Write `model`, and `tokenizer` if given, to a folder that `jf.load` reads back exactly.

    The folder appears whole or not at all, and replaces an earlier one only with `overwrite=True`.

    >>> jf.save(jf.load("sentence-transformers/all-MiniLM-L6-v2", dtype="int8"), "minilm-int8")
    >>> jf.load("minilm-int8").dtype
    'int8'
    """
    check_writable(model, tokenizer)
    with atomic_folder(folder, overwrite=overwrite) as draft:
        write_saved(model, draft, tokenizer)


def write_saved(model: Model, folder: Path, tokenizer: Tokenizer | None) -> None:
    tensors: dict[str, Any] = {}
    for path, weight in named_weights(model).items():
        value = weight.get_value()
        if isinstance(value, Int8Matrix):
            tensors |= {f"{path}.{part}": getattr(value, part) for part in _INT8_PARTS}
        else:
            tensors[path] = value
    manifest = {
        "format_version": FORMAT_VERSION,
        "dtype": model.dtype,
        "block_size": BLOCK if model.dtype == "int8" else None,
        "head": model.head_name,
        "recipe": _recipe_to_json(model.head.recipe) if model.head_name == "embedding" else None,
        "config": model.config.to_dict(),
    }
    write_safetensors(folder / _WEIGHTS, tensors)
    if tokenizer is not None:
        tokenizer._save(folder)
    # Last, so that even the hidden draft of a killed save does not load.
    write_json(folder / MANIFEST, manifest)


def check_writable(model: Any, tokenizer: Any) -> None:
    check_model(model)
    if has_lora(model):
        raise InputError("This model has LoRA. Use jf.training.merge_lora first, or jf.training.save_lora instead.")
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must come from jf.load_tokenizer, not be a {type(tokenizer).__name__}.")


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def open_saved(files: ModelFiles, overrides: Mapping[str, Any] | None) -> Checkpoint:
    manifest = files.json(MANIFEST)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{files.name} has format version {version}, but this jaxformers reads up to {FORMAT_VERSION}. "
            "Upgrade jaxformers."
        )
    try:
        check_integer("format_version", version, 1, FORMAT_VERSION)
        check_choice("dtype", manifest["dtype"], DTYPES)
        check_choice("block_size", manifest["block_size"], (BLOCK if manifest["dtype"] == "int8" else None,))
        config = read_config(dict(manifest["config"]), None, files.name)
        check_choice("head", manifest["head"], (None, "embedding", *ARCHITECTURES[config.model_type].heads))
        recipe = _recipe_from_json(manifest["recipe"], config) if manifest["head"] == "embedding" else None
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{MANIFEST} in {files.name} cannot be used: {problem}") from None
    tensors = _join_int8(read_safetensors(files, _WEIGHTS), files.name)
    if any(tensor.dtype == "calibrated int8" for tensor in tensors.values()) != (manifest["dtype"] == "int8"):
        raise CheckpointError(f"{MANIFEST} in {files.name} says {manifest['dtype']}, but {_WEIGHTS} is not.")
    config = read_config(config.to_dict(), overrides, files.name)
    read_recipe: Any = None if recipe is None else lambda: (recipe, [])
    return Checkpoint(files.name, config, tensors, manifest["head"], read_recipe, saved_dtype=manifest["dtype"])


def _join_int8(tensors: list[Tensor], source: str) -> dict[str, Tensor]:
    """Present the parts of each int8 matrix as one tensor, once they are known to fit together."""
    named = {tensor.name: tensor for tensor in tensors}
    for path in [name.removesuffix(".values") for name in named if name.endswith(".values")]:
        refuse_mismatches(source, missing=[name for part in _INT8_PARTS if (name := f"{path}.{part}") not in named])
        parts = {part: named.pop(f"{path}.{part}") for part in _INT8_PARTS}
        shape = (int(np.prod(parts["offset"].shape)), int(np.prod(parts["center"].shape)))
        sizes = (tuple(max(size, 1) for size in shape), (max(shape[1], 1),), (max(shape[1], 1),))
        expected = vars(jax.eval_shape(to_int8, *(jax.ShapeDtypeStruct(size, np.float32) for size in sizes)))
        refuse_mismatches(
            source,
            misshapen=[
                f"{t.name} is {t.dtype}{list(t.shape)}, not {expected[part].dtype}{list(expected[part].shape)}"
                for part, t in parts.items()
                if (t.shape, t.dtype) != (expected[part].shape, str(expected[part].dtype))
            ],
        )

        def read(parts: dict[str, Tensor] = parts) -> Any:
            return Int8Matrix(**{part: tensor.read() for part, tensor in parts.items()})

        named[path] = Tensor(path, shape, "calibrated int8", read)
    return named


def _recipe_to_json(recipe: Recipe) -> dict[str, Any]:
    stages = [{"kind": type(stage).__name__.lower(), **vars(stage)} for stage in recipe.stages]
    return vars(recipe) | {"stages": stages, "prompts": dict(recipe.prompts)}


def _recipe_from_json(saved: Mapping[str, Any], config: Config) -> Recipe:
    def stage(kind: str, **fields: Any) -> Dense | Normalize:
        check_choice("stage", kind, ("dense", "normalize"))
        if kind == "normalize":
            return Normalize()
        check_choice("activation", fields["activation"], ACTIVATIONS)
        return Dense(check_integer("outputs", fields["outputs"], 1), fields["activation"], bool(fields["bias"]))

    for pooling in saved["poolings"] or [None]:
        check_choice("pooling", pooling, POOLINGS)
    check_choice("default_prompt_name", saved["default_prompt_name"], (None, *saved["prompts"]))
    return Recipe(
        poolings=tuple(saved["poolings"]),
        stages=tuple(stage(**fields) for fields in saved["stages"]),
        max_length=check_integer("max_length", saved["max_length"], 1, config.max_length),
        include_prompt=bool(saved["include_prompt"]),
        prompts=tuple((name, str(text)) for name, text in saved["prompts"].items()),
        default_prompt_name=saved["default_prompt_name"],
        similarity=None if saved["similarity"] is None else str(saved["similarity"]),
    )
