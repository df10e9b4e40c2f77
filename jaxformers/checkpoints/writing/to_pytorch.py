"""Writing a folder that transformers, and for a model with a recipe sentence-transformers, loads."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.checkpoints.names import Stored, stage_prefixes, stored_weights
from jaxformers.checkpoints.reading.recipes import DENSE_ACTIVATIONS, POOLING_NAMES, SETTINGS
from jaxformers.checkpoints.reading.shared_tables import EACH_STACKS_COPY
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.saved import write_generation, write_json
from jaxformers.errors import InputError, warn_caller
from jaxformers.models.architecture import HeadSpec
from jaxformers.models.embedding import Dense, Norm, Normalize, Recipe, RecipeHead, recipe_of
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights
from jaxformers.text.tokenizer import Tokenizer, codec_of

# Rearranged weights are copied, one shard at a time.
SHARD_BYTES = 2**31
_METADATA = {"format": "pt"}
_STAGE_TYPES = {Dense: "Dense", Norm: "LayerNorm", Normalize: "Normalize"}


def write_pytorch(model: Model, folder: Path, tokenizer: Tokenizer | None) -> None:
    architecture = ARCHITECTURES[model.config.model_type]
    head = torch_head(model)
    if not torch_class(model):
        raise InputError(
            f"transformers has no class for the encoder of a {model.config.model_type} model alone. "
            "Export the whole model, or use jf.save or the format 'stablehlo'."
        )
    _check_tokenizer(model, tokenizer)
    plan = stored_weights(model)
    if head is not None:
        # PyTorch's classes have a pooler only where their head reads it.
        plan = {path: stored for path, stored in plan.items() if head.needs_pooler or ".pooler." not in path}
    else:
        plan = {path: stored for path, stored in plan.items() if not path.startswith("head.")}
        if model.backbone.pooler is None and architecture.describe(model.config).pooler:
            warn_caller(
                f"This model has no pooler. Load it with {architecture.torch_class}.from_pretrained(..., "
                "add_pooling_layer=False), or transformers makes up a random one."
            )

    _write_weights(model, plan, folder)
    if tokenizer is not None:
        codec_of(tokenizer).save(folder)
    if (recipe := recipe_of(model.head)) is not None:
        _write_recipe(model, recipe, folder, tokenizer)
    write_generation(model, folder)
    # Last, so that even the hidden draft of a killed export does not load.
    write_json(folder / "config.json", _config(model))


def _check_tokenizer(model: Model, tokenizer: Tokenizer | None) -> None:
    has_recipe = recipe_of(model.head) is not None
    if has_recipe and tokenizer is None:
        raise InputError("sentence-transformers cannot read text without a tokenizer in the folder. Pass tokenizer=.")
    if not has_recipe and tokenizer is not None and codec_of(tokenizer).conventions.lowercases:
        raise InputError(
            "transformers has no setting that makes this kind of tokenizer lowercase, and would give other ids. "
            "Export one that was loaded with lowercase=False, and lowercase the texts yourself."
        )


def torch_class(model: Model) -> str:
    """Empty if transformers has none."""
    architecture = ARCHITECTURES[model.config.model_type]
    if architecture.decoder is not None and model.decoder is None:
        return architecture.heads["encoder"].torch_class
    return (torch_head(model) or architecture).torch_class


def torch_head(model: Model) -> HeadSpec | None:
    """The model's head, if a transformers class has it. A recipe's stages lie beside a bare backbone."""
    if isinstance(model.head, RecipeHead):
        return None
    return ARCHITECTURES[model.config.model_type].heads.get(model.head_name or "")


def torch_prefix(model: Model, path: str) -> str:
    """What the model's PyTorch class puts before the plain names of the weight at `path`."""
    architecture = ARCHITECTURES[model.config.model_type]
    prefixed = not path.startswith("head.") and (torch_head(model) is not None or architecture.always_prefixed)
    return architecture.prefix if prefixed else ""


def _write_weights(model: Model, plan: Mapping[str, Stored], folder: Path) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory  # Slow to import.

    item_bytes = np.dtype(model.dtype).itemsize
    shards = split_state_dict_into_shards_factory(
        dict(plan),
        get_storage_size=lambda stored: math.prod(stored.shape) * item_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    placed: dict[str, str] = {}
    for file, paths in shards.filename_to_tensors.items():
        tensors = dict(_tensors(model, {path: plan[path] for path in paths}))
        write_safetensors(folder / file, tensors, _METADATA)
        placed |= dict.fromkeys(tensors, file)
        del tensors  # Before the next shard's copies are made.
    if shards.is_sharded:
        write_json(folder / "model.safetensors.index.json", {"metadata": shards.metadata, "weight_map": placed})


def _tensors(model: Model, plan: Mapping[str, Stored]) -> Iterator[tuple[str, np.ndarray]]:
    """Under PyTorch's names, and all in the model's type, as PyTorch keeps even biases and norms."""
    weights, head = named_weights(model), torch_head(model)
    for path, stored in plan.items():
        prefix = torch_prefix(model, path)
        parts = stored.split(np.asarray(weights[path].get_value(), model.dtype))
        if head and path == "head.bias" and head.bias_is_buffer:
            parts = [parts[0][None]]
        for name, part in zip(stored.names, parts, strict=True):
            yield prefix + name, np.ascontiguousarray(part)
        if path == "backbone.words.weight" and _has_a_table_for_each_stack(model):
            yield from ((prefix + name, parts[0]) for name in EACH_STACKS_COPY)
        if head and path == "head.bias" and not (model.config.tie_word_embeddings or head.bias_is_buffer):
            yield f"{head.names['decoder']}.bias", parts[0]  # Untied, PyTorch holds this bias twice.


def _has_a_table_for_each_stack(model: Model) -> bool:
    """Untied, a BART in transformers no longer gives its stacks the shared table."""
    language = ARCHITECTURES[model.config.model_type].heads.get("seq2seq-lm")
    return language is not None and not (language.tied_by_tensors or model.config.tie_word_embeddings)


def _config(model: Model) -> dict[str, Any]:
    config = model.config.to_dict() | {"architectures": [torch_class(model)], "dtype": model.dtype}
    for stale in ("auto_map", "torch_dtype", "num_labels", "id2label", "label2id"):
        config.pop(stale, None)
    if (model.head_name or "").endswith("classification"):
        labels = dict(enumerate(model.config.labels))
        config |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    return config


def _write_recipe(model: Model, recipe: Recipe, folder: Path, tokenizer: Tokenizer | None) -> None:
    """In sentence-transformers' older form, which every release that has such models reads."""
    kinds = ["Transformer"]
    if recipe.poolings:
        kinds += ["Pooling", *(_STAGE_TYPES[type(stage)] for stage in recipe.stages)]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)

    lowercases = tokenizer is not None and codec_of(tokenizer).conventions.lowercases
    transformer: dict[str, Any] = {"max_seq_length": recipe.max_length, "do_lower_case": lowercases}
    if not recipe.poolings:
        transformer["transformer_task"] = "sequence-classification"
    write_json(folder / "sentence_bert_config.json", transformer)

    settings: dict[str, Any] = {"prompts": dict(recipe.prompts), "default_prompt_name": recipe.default_prompt_name}
    if model.head_name == "embedding":
        settings["similarity_fn_name"] = recipe.similarity
    else:
        settings["model_type"] = "CrossEncoder"  # Its activation is in config.json.
    if recipe.truncate_dim is not None:
        settings["truncate_dim"] = recipe.truncate_dim
    write_json(folder / SETTINGS, settings)

    if recipe.poolings:
        pooling = {"word_embedding_dimension": model.config.hidden_size, "include_prompt": recipe.include_prompt}
        write_json(folder / paths[1] / "config.json", pooling | _pooling_modes(recipe.poolings))
        _write_stages(model, recipe, [folder / path for path in paths[2:]])


def _write_stages(model: Model, recipe: Recipe, folders: list[Path]) -> None:
    plan, activations = stored_weights(model), {ours: theirs for theirs, ours in DENSE_ACTIVATIONS.items()}
    for stage, prefix, folder in zip(recipe.stages, stage_prefixes(recipe.stages), folders, strict=True):
        if isinstance(stage, Normalize):
            continue
        own = {path: stored for path, stored in plan.items() if path.startswith(f"head.{prefix}")}
        tensors = {name.removeprefix(prefix): value for name, value in _tensors(model, own)}
        settings: dict[str, Any]
        if isinstance(stage, Dense):
            settings = {
                "in_features": tensors["linear.weight"].shape[1],
                "out_features": stage.outputs,
                "bias": stage.bias,
                "activation_function": activations[stage.activation],
            }
        else:
            settings = {"dimension": len(tensors["norm.weight"])}
        if model.head_name != "embedding" and folder == folders[-1]:
            settings["module_output_name"] = "scores"
        write_json(folder / "config.json", settings)
        write_safetensors(folder / "model.safetensors", tensors, _METADATA)


def _pooling_modes(poolings: tuple[str, ...]) -> dict[str, Any]:
    if poolings == tuple(ours for ours, _, _ in POOLING_NAMES if ours in poolings):
        return {flag: ours in poolings for ours, _, flag in POOLING_NAMES}
    # The older form cannot give an order of its own.
    names = {ours: theirs for ours, theirs, _ in POOLING_NAMES}
    return {"pooling_mode": [names[pooling] for pooling in poolings]}
