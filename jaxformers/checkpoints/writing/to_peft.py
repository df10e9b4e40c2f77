"""Writing a model's adapters as a folder that peft loads."""

import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxformers.checkpoints.adapters import OUTPUT_TABLE, TASK_HEADS, WORDS, has_tied_head, layers_of, whole_weights
from jaxformers.checkpoints.names import Stored, output_module, stored_weights
from jaxformers.checkpoints.origin import origin_of
from jaxformers.checkpoints.reading.peft.files import BASE_LAYER, LENGTHS, PREFIX, WEIGHTS
from jaxformers.checkpoints.reading.peft.settings import TASK_TYPES
from jaxformers.checkpoints.reading.shared_tables import EACH_STACKS_COPY
from jaxformers.checkpoints.tensors import write_safetensors
from jaxformers.checkpoints.writing.saved import write_json
from jaxformers.checkpoints.writing.to_pytorch import torch_class, torch_head, torch_prefix
from jaxformers.errors import InputError
from jaxformers.hub.adapters import ADAPTER_CONFIG
from jaxformers.kernels.matrices import as_matrix
from jaxformers.layers.lora import LoraLinear
from jaxformers.models.embedding import ScoreHead
from jaxformers.models.model import Model
from jaxformers.models.parts import argument_of
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import named_weights


class _Pair(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    alpha: float
    lengths: np.ndarray | None


def write_peft(model: Model, folder: Path) -> None:
    if isinstance(model.head, ScoreHead):
        raise InputError("PEFT has no place for this cross-encoder's stages. Use the format 'jaxformers', or merge.")
    plan, layers, whole = _plan(model), layers_of(model, LoraLinear), whole_weights(model)
    dropout = max((layer.spec.dropout for layer in layers.values()), default=0.0)
    if any(layer.experts for layer in layers.values()):
        raise InputError(
            "PEFT has no adapter that experts share. Use the format 'jaxformers', or merge, "
            'or give add_lora layers="attention.*".'
        )
    if model.head_name in TASK_HEADS:  # peft saves such a head whole, and then allows no adapter in it.
        for path in [path for path in layers if path.startswith("head.")]:
            whole[f"{path}.weight"] = layers.pop(path).merged().weight.get_value()
    pairs = {module: pair for path, layer in layers.items() for module, pair in _pairs(layer, plan[f"{path}.weight"])}
    if not pairs:
        raise InputError("PEFT needs an adapter outside the head. Use the format 'jaxformers', or merge.")

    tensors, modules_to_save = _whole_tensors(model, whole, plan, pairs)
    has_loose_biases = any(name.endswith(".bias") and not _is_within(name, modules_to_save) for name in tensors)
    for module, pair in pairs.items():
        tensors |= {f"{module}.lora_A.weight": pair.down, f"{module}.lora_B.weight": pair.up}
        if pair.lengths is not None:
            tensors[module + LENGTHS] = pair.lengths
    metadata = {"format": "pt"}
    if str(model.head_name).endswith("classification"):
        metadata["labels"] = json.dumps(model.config.labels)
    write_safetensors(folder / WEIGHTS, {PREFIX + name: value for name, value in tensors.items()}, metadata)
    settings = {
        "lora_dropout": dropout,
        "use_dora": any(pair.lengths is not None for pair in pairs.values()),
        "bias": "all" if has_loose_biases else "none",
        "modules_to_save": modules_to_save or None,
    }
    write_json(folder / ADAPTER_CONFIG, _base_settings(model, folder) | _adapter_settings(pairs) | settings)


def _plan(model: Model) -> dict[str, Stored]:
    """With the full names of the modules in the model's PyTorch class."""
    plan, live_names = {}, ARCHITECTURES[model.config.model_type].live_names
    for path, stored in stored_weights(model).items():
        # Without a head no live module has a prefix, although CLIP's files do.
        prefix = torch_prefix(model, path) if torch_head(model) else ""
        names = list(stored.names)
        for in_file, in_model in live_names.items():
            names = [name.replace(in_file, in_model) for name in names]
        plan[path] = stored.renamed(prefix + name for name in names)
    if output := output_module(model):
        # peft goes by the name of the live module, where transformers stores its weight under an older one.
        live = {stored: alias for alias, stored in ARCHITECTURES[model.config.model_type].aliases.items()}
        plan[OUTPUT_TABLE] = plan[WORDS].renamed([f"{live.get(output, output)}.weight"])
    return plan


def _pairs(layer: LoraLinear, stored: Stored) -> Iterator[tuple[str, _Pair]]:
    """An adapter that the parts of a product share gives each of them the same first matrix."""
    down, up = (np.asarray(half.get_value(), np.float32) for half in (layer.lora_down, layer.lora_up))
    spec, ups = layer.spec, stored.with_columns(len(down)).split(up)
    lengths: list[Any] = [None] * len(ups)
    if layer.lora_gain is not None:
        rows = as_matrix(layer.weight.get_value()).take_rows(jnp.arange(len(up)))
        whole = np.linalg.norm(layer.adapted(rows), axis=1) * np.asarray(layer.lora_gain.get_value(), np.float32)
        lengths = [one[:, 0] for one in stored.with_columns(1).split(whole[:, None])]
    for part, name in enumerate(stored.names):
        own = part if spec.kinds else 0
        start, rank = sum(spec.ranks[:own]), spec.ranks[own]
        if rank:
            pair = _Pair(
                down[start : start + rank], ups[part][:, start : start + rank], spec.scales[own] * rank, lengths[part]
            )
            yield name.removesuffix(".weight"), pair


def _whole_tensors(
    model: Model, whole: dict[str, Any], plan: Mapping[str, Stored], pairs: Mapping[str, _Pair]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The tensors that replace the base's, and the modules that peft must know to be saved whole."""
    weights = named_weights(model)
    if WORDS in whole and has_tied_head(model):
        whole[OUTPUT_TABLE] = whole[WORDS]
    for bias in [path.removesuffix("weight") + "bias" for path in whole]:  # peft wants all of a module's tensors.
        if bias in weights:
            whole.setdefault(bias, weights[bias].get_value())

    tensors, modules = {}, set()
    for path, value in whole.items():
        parts = dict(zip(plan[path].names, plan[path].split(np.asarray(value, np.float32)), strict=True))
        if path == WORDS and model.decoder is not None and ARCHITECTURES[model.config.model_type].shares_words:
            parts = {torch_prefix(model, path) + name: np.asarray(value, np.float32) for name in EACH_STACKS_COPY}
        for name, part in parts.items():
            module, _, kind = name.rpartition(".")
            tensors[f"{module}{BASE_LAYER}.{kind}" if module in pairs else name] = part
            if path.startswith("head.") and model.head_name in TASK_HEADS:
                modules.add(module.partition(".")[0])
            elif kind == "weight" and module not in pairs:
                modules.add(module)
    head = torch_head(model)
    if OUTPUT_TABLE in whole and "head.bias" in weights and head and not head.bias_is_buffer:
        tensors[f"{output_module(model)}.bias"] = np.asarray(weights["head.bias"].get_value())
    return tensors, sorted(modules)


def _is_within(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _base_settings(model: Model, folder: Path) -> dict[str, Any]:
    # PEFT's classes for tasks all pass input_ids on.
    origin, task = (
        origin_of(model),
        TASK_TYPES.get(model.head_name or "") if argument_of(model) == "input_ids" else None,
    )
    name = torch_class(model) if model.vision is None else "AutoModel"
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": origin.name_from(folder),
        "revision": origin.revision,
        "task_type": task,
        "auto_mapping": {"base_model_class": name, "parent_library": "transformers"} if name and not task else None,
        "fan_in_fan_out": ARCHITECTURES[model.config.model_type].transposed,
        "inference_mode": True,
    }


def _adapter_settings(pairs: Mapping[str, _Pair]) -> dict[str, Any]:
    ranks = {module: len(pair.down) for module, pair in pairs.items()}
    # Dividing by the rank and multiplying again may have left an error in the last digit.
    alphas = {module: _whole_if_near(pair.alpha) for module, pair in pairs.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    return {
        "target_modules": sorted(pairs),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
    }


def _whole_if_near(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number
