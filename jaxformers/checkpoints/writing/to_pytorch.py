"""Writing a folder that transformers, and for the embedding head sentence-transformers, loads."""

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.checkpoints.names import Stored, dense_stage_name, stored_weights
from jaxformers.checkpoints.reading.recipes import DENSE_ACTIVATIONS, POOLING_NAMES
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.saved import write_json
from jaxformers.models.embedding import Dense
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights
from jaxformers.text.tokenizer import Tokenizer, codec_of

# Rearranged weights are copied, one shard at a time.
SHARD_BYTES = 2**31
_METADATA = {"format": "pt"}


def write_pytorch(model: Model, folder: Path, tokenizer: Tokenizer | None) -> None:
    architecture = ARCHITECTURES[model.config.model_type]
    head = architecture.heads.get(model.head_name or "")
    plan = stored_weights(model)
    if head is not None:
        # PyTorch's classes have a pooler only where their head reads it.
        plan = {path: stored for path, stored in plan.items() if head.needs_pooler or ".pooler." not in path}
    else:
        plan = {path: stored for path, stored in plan.items() if path.startswith("backbone.")}
        if model.backbone.pooler is None and architecture.describe(model.config).pooler:
            warnings.warn(
                f"This model has no pooler. Load it with {architecture.torch_class}.from_pretrained(..., "
                "add_pooling_layer=False), or transformers makes up a random one.",
                stacklevel=4,
            )

    _write_weights(model, plan, folder)
    if tokenizer is not None:
        codec_of(tokenizer).save(folder)
    if model.head_name == "embedding":
        if tokenizer is None:
            warnings.warn("sentence-transformers needs a tokenizer in the folder. Pass tokenizer=.", stacklevel=4)
        _write_recipe(model, folder)
    # Last, so that even the hidden draft of a killed export does not load.
    write_json(folder / "config.json", _config(model, (head or architecture).torch_class))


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
    architecture, weights = ARCHITECTURES[model.config.model_type], named_weights(model)
    head = architecture.heads.get(model.head_name or "")
    for path, stored in plan.items():
        prefix = architecture.prefix if head and path.startswith("backbone.") else ""
        parts = stored.split(np.asarray(weights[path].get_value(), model.dtype))
        for name, part in zip(stored.names, parts, strict=True):
            yield prefix + name, np.ascontiguousarray(part)
        if head and path == "head.bias" and not model.config.tie_word_embeddings:
            yield f"{head.names['decoder']}.bias", parts[0]  # Untied, PyTorch holds this bias twice.


def _config(model: Model, torch_class: str) -> dict[str, Any]:
    config = model.config.to_dict() | {"architectures": [torch_class], "dtype": model.dtype}
    for stale in ("torch_dtype", "num_labels", "id2label", "label2id"):
        config.pop(stale, None)
    if (model.head_name or "").endswith("classification"):
        labels = dict(enumerate(model.config.labels))
        config |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    return config


def _write_recipe(model: Model, folder: Path) -> None:
    """In sentence-transformers' older form, which every release reads."""
    recipe, width = model.head.recipe, model.config.hidden_size
    kinds = ["Transformer", "Pooling", *(type(stage).__name__ for stage in recipe.stages)]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": recipe.max_length, "do_lower_case": False})
    settings = {
        "prompts": dict(recipe.prompts),
        "default_prompt_name": recipe.default_prompt_name,
        "similarity_fn_name": recipe.similarity,
    }
    write_json(folder / "config_sentence_transformers.json", settings)
    pooling = {"word_embedding_dimension": width, "include_prompt": recipe.include_prompt}
    write_json(folder / paths[1] / "config.json", pooling | _pooling_modes(recipe.poolings))

    activations = {ours: theirs for theirs, ours in DENSE_ACTIVATIONS.items()}
    dense = [(stage, path) for stage, path in zip(recipe.stages, paths[2:], strict=True) if isinstance(stage, Dense)]
    for index, (stage, path) in enumerate(dense):
        own = {ours: stored for ours, stored in stored_weights(model).items() if f"head.dense.{index}." in ours}
        prefix = dense_stage_name(index).removesuffix("linear")
        tensors = {name.removeprefix(prefix): value for name, value in _tensors(model, own)}
        sizes = {"in_features": tensors["linear.weight"].shape[1], "out_features": stage.outputs, "bias": stage.bias}
        write_json(folder / path / "config.json", sizes | {"activation_function": activations[stage.activation]})
        write_safetensors(folder / path / "model.safetensors", tensors, _METADATA)


def _pooling_modes(poolings: tuple[str, ...]) -> dict[str, Any]:
    if poolings == tuple(ours for ours, _, _ in POOLING_NAMES if ours in poolings):
        return {flag: ours in poolings for ours, _, flag in POOLING_NAMES}
    # The older form cannot give an order of its own.
    names = {ours: theirs for ours, theirs, _ in POOLING_NAMES}
    return {"pooling_mode": [names[pooling] for pooling in poolings]}
