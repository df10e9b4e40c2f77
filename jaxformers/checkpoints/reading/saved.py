"""Reading a folder from `jf.save`. docs/precision.md describes the format."""

from collections.abc import Mapping
from typing import Any

from jaxformers.checkpoints.quantized_files import CALIBRATED, read_weights
from jaxformers.checkpoints.reading.assembly import Checkpoint, read_config
from jaxformers.checkpoints.reading.generation import read_generation, with_generation
from jaxformers.checkpoints.reading.processors import with_processor
from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.hub.sources import MANIFEST, ModelFiles
from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.matrices.quantized import BLOCK
from jaxformers.layers.pooling import POOLINGS
from jaxformers.models.config import Config
from jaxformers.models.embedding import Colbert, Dense, LogitScore, Norm, Normalize, Recipe, Splade, Stage
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import DTYPES, QUANTIZED

FORMAT_VERSION = 2
WEIGHTS = "weights.safetensors"
VISION = "vision"
"""The subfolder of an image tower, which is a saved model too."""
STAGE_KINDS = {Dense: "dense", Norm: "layer_norm", Normalize: "normalize"}
RECIPE_KINDS = {Splade: "splade", Colbert: "colbert", LogitScore: "logit_score"}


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
        quantized = manifest["dtype"] in QUANTIZED
        check_choice("block_size", manifest["block_size"], (BLOCK if quantized else None,))
        config = read_config(dict(manifest["config"]), None, files.name)
        head, recipe = manifest["head"], None
        if head == "cross-encoder":  # Some stored folders give this name to a classifier with a recipe.
            head = "sequence-classification"
        own_heads = ARCHITECTURES[config.model_type].heads
        check_choice("head", head, (None, "embedding", "sequence-classification", *own_heads))
        may_have_recipe = head in ("embedding", "sequence-classification", "masked-lm", "causal-lm")
        if may_have_recipe and (head not in own_heads or manifest.get("recipe")):
            recipe = _recipe_from_json(manifest["recipe"], config, embeds=head == "embedding")
    except CheckpointError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{MANIFEST} in {files.name} cannot be used: {problem}") from None
    tensors = read_weights(files, WEIGHTS, maps=files.snapshot is not None)
    held = {CALIBRATED.get(tensor.dtype) for tensor in tensors.values()}
    if next((dtype for dtype in ("int4", "int8") if dtype in held), None) != (manifest["dtype"] if quantized else None):
        raise CheckpointError(f"{MANIFEST} in {files.name} says {manifest['dtype']}, but {WEIGHTS} is not.")
    config = with_generation(read_config(config.to_dict(), overrides, files.name), read_generation(files))
    config = with_processor(config, files)
    if recipe is None:
        vision = open_saved(files.at(files.subfolder / VISION), None) if manifest.get(VISION) else None
        return Checkpoint(files.name, config, tensors, head, saved_dtype=manifest["dtype"], vision=vision)
    own = None if recipe.poolings or head == "embedding" else head
    return Checkpoint(files.name, config, tensors, own, lambda: (recipe, []), head, manifest["dtype"])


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
    kind = None
    if (fields := saved.get("kind")) is not None:
        classes = {name: one for one, name in RECIPE_KINDS.items()}
        check_choice("kind", fields["name"], classes)
        own = {
            key: tuple(value) if isinstance(value, list) else value for key, value in fields.items() if key != "name"
        }
        kind = classes[fields["name"]](**own)
    if embeds and not (saved["poolings"] or isinstance(kind, Colbert)):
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
        kind=kind,
    )
