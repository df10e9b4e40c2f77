"""Writing a recipe as sentence-transformers' files, in the oldest form that can hold it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxformers.checkpoints.names import stage_prefixes
from jaxformers.checkpoints.reading.recipes import DENSE_ACTIVATIONS, POOLING_NAMES, SETTINGS
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.saved import write_json
from jaxformers.errors import InputError
from jaxformers.models.embedding import Colbert, Dense, LogitScore, Norm, Normalize, Recipe, Splade, Stage
from jaxformers.models.model import Model
from jaxformers.text.tokenizer import Tokenizer, codec_of

METADATA = {"format": "pt"}
_USUAL = "sentence_transformers.models"
_STAGE_TYPES = {Dense: "Dense", Norm: "LayerNorm", Normalize: "Normalize"}

_Module = tuple[str, dict[str, Any] | None, dict[str, np.ndarray]]
"""A class's path, its settings and its tensors."""


def write_recipe(
    model: Model, recipe: Recipe, tensors: Mapping[str, np.ndarray], folder: Path, tokenizer: Tokenizer | None
) -> None:
    """`tensors` are the stages'."""
    lowercases = tokenizer is not None and codec_of(tokenizer).conventions.lowercases
    transformer: dict[str, Any] = {"max_seq_length": recipe.max_length, "do_lower_case": lowercases}
    settings: dict[str, Any] = {"prompts": dict(recipe.prompts), "default_prompt_name": recipe.default_prompt_name}
    if model.head_name in ("embedding", "masked-lm"):
        settings["similarity_fn_name"] = recipe.similarity
    else:
        settings["model_type"] = "CrossEncoder"  # Its activation is in config.json.
    if recipe.truncate_dim is not None:
        settings["truncate_dim"] = recipe.truncate_dim

    first, kind = f"{_USUAL}.Transformer", recipe.kind
    prefixes = zip(recipe.stages, stage_prefixes(recipe.stages), strict=True)
    modules = [_stage(stage, prefix, tensors) for stage, prefix in prefixes]
    if isinstance(kind, Splade):
        settings["model_type"], first = "SparseEncoder", "sentence_transformers.sparse_encoder.models.MLMTransformer"
        own = {"pooling_strategy": kind.pooling, "activation_function": "log1p_relu" if kind.logs_twice else "relu"}
        modules = [("sentence_transformers.sparse_encoder.models.SpladePooling", own, {})]
    elif isinstance(kind, Colbert):
        if list(map(type, recipe.stages)) != [Dense] * (len(modules) - 1) + [Normalize]:
            raise InputError("PyLate's files hold only dense stages and then a scaling to unit length. Use jf.save.")
        settings |= _pylate_settings(kind, settings.pop("prompts")) | {"default_prompt_name": None}
        modules = [("pylate.models.Dense.Dense", *module[1:]) for module in modules[:-1]]
    elif isinstance(kind, LogitScore):
        transformer |= _language_stage(kind)
        ids = {"true_token_id": kind.true_token, "false_token_id": kind.false_token}
        modules = [("sentence_transformers.cross_encoder.modules.logit_score.LogitScore", ids, {})]
    elif not recipe.poolings:
        transformer["transformer_task"] = "sequence-classification"
    else:
        pooling = {"word_embedding_dimension": model.config.hidden_size, "include_prompt": recipe.include_prompt}
        modules.insert(0, (f"{_USUAL}.Pooling", pooling | _pooling_modes(recipe.poolings), {}))
        if model.head_name != "embedding" and (last := modules[-1][1]) is not None:
            last["module_output_name"] = "scores"

    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / SETTINGS, settings)
    _write_modules(folder, [(first, None, {}), *modules])


def _write_modules(folder: Path, modules: list[_Module]) -> None:
    entries = []
    for index, (kind, settings, tensors) in enumerate(modules):
        path = f"{index}_{kind.rpartition('.')[2]}" if index else ""
        entries.append({"idx": index, "name": str(index), "path": path, "type": kind})
        if settings is not None:
            write_json(folder / path / "config.json", settings)
        if tensors:
            write_safetensors(folder / path / "model.safetensors", tensors, METADATA)
    write_json(folder / "modules.json", entries)


def _stage(stage: Stage, prefix: str, tensors: Mapping[str, np.ndarray]) -> _Module:
    kind = f"{_USUAL}.{_STAGE_TYPES[type(stage)]}"
    if isinstance(stage, Normalize):
        return kind, None, {}
    own = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    if isinstance(stage, Norm):
        return kind, {"dimension": len(own["norm.weight"])}, own
    activation = next(theirs for theirs, ours in DENSE_ACTIVATIONS.items() if ours == stage.activation)
    sizes = {"in_features": own["linear.weight"].shape[1], "out_features": stage.outputs}
    return kind, sizes | {"bias": stage.bias, "activation_function": activation}, own


def _language_stage(kind: LogitScore) -> dict[str, Any]:
    logits = {"method": "forward", "method_output_name": "logits"}
    stage = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    if kind.chat_json is None:
        return stage | {"modality_config": {"text": logits}}
    modalities = {"text": logits, "message": logits | {"format": "flat"}}
    return stage | {"modality_config": modalities, "processing_kwargs": {"chat_template": json.loads(kind.chat_json)}}


def _pooling_modes(poolings: tuple[str, ...]) -> dict[str, Any]:
    if poolings == tuple(ours for ours, _, _ in POOLING_NAMES if ours in poolings):
        return {flag: ours in poolings for ours, _, flag in POOLING_NAMES}
    # The older form cannot give an order of its own.
    names = {ours: theirs for ours, theirs, _ in POOLING_NAMES}
    return {"pooling_mode": [names[pooling] for pooling in poolings]}


def _pylate_settings(colbert: Colbert, prompts: Mapping[str, str]) -> dict[str, Any]:
    """In the form that PyLate and sentence-transformers both load."""
    settings: dict[str, Any] = {
        "model_type": "ColBERT",
        **{f"{task}_prefix": prompts[task] for task in ("query", "document")},
        "query_length": colbert.query_length,
        "document_length": colbert.document_length,
        "do_query_expansion": colbert.expanded_length is not None,
        "attend_to_expansion_tokens": colbert.attends_to_expansion,
        "skiplist_words": list(colbert.skipped),
    }
    if colbert.expanded_length and (colbert.expansion_token or colbert.query_length != colbert.expanded_length):
        expansion = {"length": colbert.expanded_length, "token": colbert.expansion_token}
        settings["query_expansion"] = expansion | {"strategy": "min", "attend": colbert.attends_to_expansion}
    return settings
