"""Reading a folder from `jf.save`. docs/precision.md describes the format."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxformers.checkpoints.reading.assembly import Checkpoint, read_config
from jaxformers.checkpoints.reading.filling import refuse_mismatches
from jaxformers.checkpoints.reading.generation import read_generation, with_generation
from jaxformers.checkpoints.tensors import Tensor, read_safetensors
from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.hub.sources import ModelFiles
from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.matrices.int8 import BLOCK, Int8Matrix, to_int8
from jaxformers.layers.pooling import POOLINGS
from jaxformers.models.config import Config
from jaxformers.models.embedding import Dense, Norm, Normalize, Recipe, Stage
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import DTYPES

FORMAT_VERSION = 1
MANIFEST = "jaxformers.json"
WEIGHTS = "weights.safetensors"
# In the manifest, a classifier whose recipe changes its scores. Releases that would skip the recipe refuse this name.
CROSS_ENCODER = "cross-encoder"
STAGE_KINDS = {Dense: "dense", Norm: "layer_norm", Normalize: "normalize"}
_INT8_PARTS = tuple(field.name for field in dataclasses.fields(Int8Matrix))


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
        head, recipe = manifest["head"], None
        own_heads = ARCHITECTURES[config.model_type].heads
        check_choice("head", head, (None, "embedding", CROSS_ENCODER, *own_heads))
        may_have_recipe = head in ("embedding", "sequence-classification", CROSS_ENCODER)
        if may_have_recipe and (head not in own_heads or manifest.get("recipe")):
            recipe = _recipe_from_json(manifest["recipe"], config, embeds=head == "embedding")
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{MANIFEST} in {files.name} cannot be used: {problem}") from None
    tensors = _join_int8(read_safetensors(files, WEIGHTS), files.name)
    if any(tensor.dtype == "calibrated int8" for tensor in tensors.values()) != (manifest["dtype"] == "int8"):
        raise CheckpointError(f"{MANIFEST} in {files.name} says {manifest['dtype']}, but {WEIGHTS} is not.")
    config = with_generation(read_config(config.to_dict(), overrides, files.name), read_generation(files))
    head = "sequence-classification" if head == CROSS_ENCODER else head
    if recipe is None:
        return Checkpoint(files.name, config, tensors, head, saved_dtype=manifest["dtype"])
    own = None if recipe.poolings else head
    return Checkpoint(files.name, config, tensors, own, lambda: (recipe, []), head, manifest["dtype"])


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


def _recipe_from_json(saved: Mapping[str, Any], config: Config, embeds: bool) -> Recipe:
    def stage(kind: str, **fields: Any) -> Stage:
        check_choice("stage", kind, STAGE_KINDS.values())
        if kind != "dense":
            return Normalize() if kind == "normalize" else Norm()
        check_choice("activation", fields["activation"], ACTIVATIONS)
        return Dense(check_integer("outputs", fields["outputs"], 1), fields["activation"], bool(fields["bias"]))

    stages, truncate_dim, limit = list(saved["stages"]), None, saved["max_length"]
    if stages and stages[-1]["kind"] == "truncate":
        truncate_dim = check_integer("outputs", stages.pop()["outputs"], 1)
    if embeds or limit is not None:
        check_integer("max_length", limit, 1, config.max_length)
    if embeds and not saved["poolings"]:
        raise InputError("the recipe has no pooling.")
    for pooling in saved["poolings"]:
        check_choice("pooling", pooling, POOLINGS)
    check_choice("default_prompt_name", saved["default_prompt_name"], (None, *saved["prompts"]))
    return Recipe(
        poolings=tuple(saved["poolings"]),
        stages=tuple(stage(**fields) for fields in stages),
        max_length=limit,
        include_prompt=bool(saved["include_prompt"]),
        prompts=tuple((name, str(text)) for name, text in saved["prompts"].items()),
        default_prompt_name=saved["default_prompt_name"],
        similarity=None if saved["similarity"] is None else str(saved["similarity"]),
        truncate_dim=truncate_dim,
    )
