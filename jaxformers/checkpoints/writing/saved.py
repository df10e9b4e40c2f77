"""`jf.save`. docs/precision.md describes the format."""

import json
from pathlib import Path
from typing import Any

from jaxformers.checkpoints.quantized_files import write_weights
from jaxformers.checkpoints.reading.generation import GENERATION_FILE
from jaxformers.checkpoints.reading.processors import PROCESSOR_FILE
from jaxformers.checkpoints.reading.saved import FORMAT_VERSION, RECIPE_KINDS, STAGE_KINDS, VISION, WEIGHTS
from jaxformers.errors import InputError
from jaxformers.hub.sources import MANIFEST, Source
from jaxformers.kernels.matrices.quantized import BLOCK
from jaxformers.layers.lora import has_lora
from jaxformers.models.config import generation_file, processor_file
from jaxformers.models.embedding import Recipe, recipe_of
from jaxformers.models.model import Model, with_vision
from jaxformers.models.weights import check_model, is_quantized, named_weights
from jaxformers.records.atomic import atomic_folder
from jaxformers.text.tokenizer import Tokenizer, codec_of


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
    tower, model, recipe = model.vision, with_vision(model, None), recipe_of(model.head)
    manifest = {
        "format_version": FORMAT_VERSION,
        "dtype": model.dtype,
        "block_size": BLOCK if is_quantized(model) else None,
        "head": model.head_name,
        "recipe": None if recipe is None else _recipe_to_json(recipe),
        "config": model.config.to_dict(),
    }
    if tower is not None:
        (folder / VISION).mkdir()
        write_saved(tower, folder / VISION, None)
        write_settings(tower, folder)
        manifest[VISION] = True
    write_weights(folder / WEIGHTS, {path: weight.get_value() for path, weight in named_weights(model).items()})
    if tokenizer is not None:
        codec_of(tokenizer).save(folder)
    write_settings(model, folder)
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


def write_settings(model: Model, folder: Path) -> None:
    """The files that came with the config."""
    for file, content in (
        (GENERATION_FILE, generation_file(model.config)),
        (PROCESSOR_FILE, processor_file(model.config)),
    ):
        if content is not None:
            write_json(folder / file, content)


def _recipe_to_json(recipe: Recipe) -> dict[str, Any]:
    stages = [{"kind": STAGE_KINDS[type(stage)], **vars(stage)} for stage in recipe.stages]
    fields = vars(recipe) | {"stages": stages, "prompts": dict(recipe.prompts)}
    if (width := fields.pop("truncate_dim")) is not None:
        stages.append({"kind": "truncate", "outputs": width})
    if (kind := fields.pop("kind")) is not None:
        fields["kind"] = {"name": RECIPE_KINDS[type(kind)], **vars(kind)}
    return fields
