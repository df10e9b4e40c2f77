"""Writing a folder that transformers, and for a model with a recipe sentence-transformers, loads."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.checkpoints.names import Stored, stored_weights
from jaxformers.checkpoints.reading.shared_tables import EACH_STACKS_COPY
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.recipes import METADATA, write_recipe
from jaxformers.checkpoints.writing.saved import write_json, write_settings
from jaxformers.errors import InputError, warn_caller
from jaxformers.models.architecture import HeadSpec
from jaxformers.models.embedding import RecipeHead, recipe_of
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights
from jaxformers.text.tokenizer import Tokenizer, codec_of

# Rearranged weights are copied, one shard at a time.
SHARD_BYTES = 2**31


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
        stages = {path: stored for path, stored in stored_weights(model).items() if path.startswith("head.")}
        tensors = dict(_tensors(model, stages)) if isinstance(model.head, RecipeHead) else {}
        write_recipe(model, recipe, tensors, folder, tokenizer)
    write_settings(model, folder)
    config = _config(model)
    if model.vision is not None:
        write_settings(model.vision, folder)
        (whole,) = ARCHITECTURES[model.vision.config.model_type].tower_of.values()
        config = whole.join(config, _config(model.vision))
    # Last, so that even the hidden draft of a killed export does not load.
    write_json(folder / "config.json", config)


def _check_tokenizer(model: Model, tokenizer: Tokenizer | None) -> None:
    has_recipe = recipe_of(model.head) is not None
    if has_recipe and not model.config.vocab_size:
        raise InputError("A pooling of images cannot be exported. Export the model from jf.load, or use jf.save.")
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
    prefixed = not path.startswith(("head.", "vision.")) and (
        torch_head(model) is not None or architecture.always_prefixed
    )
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
        write_safetensors(folder / file, tensors, METADATA)
        placed |= dict.fromkeys(tensors, file)
        del tensors  # Before the next shard's copies are made.
    if shards.is_sharded:
        write_json(folder / "model.safetensors.index.json", {"metadata": shards.metadata, "weight_map": placed})


def _tensors(model: Model, plan: Mapping[str, Stored]) -> Iterator[tuple[str, np.ndarray]]:
    """Under PyTorch's names, and all in the model's type, as PyTorch keeps even biases and norms."""
    weights, head, absent = named_weights(model), torch_head(model), ARCHITECTURES[model.config.model_type].absent
    for path, stored in plan.items():
        prefix = torch_prefix(model, path)
        parts = stored.split(np.asarray(weights[path].get_value(), model.dtype))
        if head and path == "head.bias" and head.bias_is_buffer:
            parts = [parts[0][None]]
        for name, part in zip(stored.names, parts, strict=True):
            if not re.fullmatch(absent, name):
                yield prefix + name, np.asarray(part, order="C")
        if path == "backbone.words.weight" and _has_a_table_for_each_stack(model):
            yield from ((prefix + name, parts[0]) for name in EACH_STACKS_COPY)
        if head and path == "head.bias" and not (model.config.tie_word_embeddings or head.bias_is_buffer):
            yield f"{head.names['decoder']}.bias", parts[0]  # Untied, PyTorch holds this bias twice.


def _has_a_table_for_each_stack(model: Model) -> bool:
    """Untied, a BART in transformers no longer gives its stacks the shared table."""
    family = ARCHITECTURES[model.config.model_type]
    return family.shares_words and not (family.heads["seq2seq-lm"].tied_by_tensors or model.config.tie_word_embeddings)


def _config(model: Model) -> dict[str, Any]:
    config = model.config.to_dict() | {"architectures": [torch_class(model)], "dtype": model.dtype}
    for stale in ("auto_map", "torch_dtype", "num_labels", "id2label", "label2id"):
        config.pop(stale, None)
    if (model.head_name or "").endswith("classification"):
        labels = dict(enumerate(model.config.labels))
        config |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    return config
