"""Our own format for adapters: one safetensors file, with the weights under their paths.

In version 1, all the adapters have one scale and rank. Version 2 describes each, and may replace any weight.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformers.checkpoints.adapters import SAME_HEAD, Adapter, layers_of, task_weights, whole_weights, with_adapters
from jaxformers.checkpoints.reading.peft.files import fitting
from jaxformers.checkpoints.reading.peft.settings import check_dropout
from jaxformers.checkpoints.tensors import damaged
from jaxformers.errors import InputError, check_integer, check_number
from jaxformers.hub.sources import Source
from jaxformers.layers.lora import LoraLinear, LoraSpec
from jaxformers.models.model import Model
from jaxformers.training.storage import read_tensors, write_tensors

_FORMATS = ("jaxformers-lora-1", "jaxformers-lora-2")


def write_lora_file(model: Model, path: Path) -> None:
    layers, whole = layers_of(model, LoraLinear), whole_weights(model)
    tensors = dict(whole)
    for name, layer in layers.items():
        tensors |= {f"{name}.lora_down": layer.lora_down.get_value(), f"{name}.lora_up": layer.lora_up.get_value()}
        if layer.lora_gain is not None:
            tensors[f"{name}.lora_gain"] = layer.lora_gain.get_value()
    specs = {name: dataclasses.asdict(layer.spec) for name, layer in layers.items()}
    write_tensors(path, _FORMATS[-1], tensors, {"adapters": specs})


def with_lora_file(model: Model, path: Source) -> Model:
    tensors, notes = read_tensors(path, *_FORMATS)
    adapters = {}
    try:
        for name in [name.removesuffix(".lora_down") for name in tensors if name.endswith(".lora_down")]:
            down, up = tensors.pop(f"{name}.lora_down"), tensors.pop(f"{name}.lora_up")
            if "adapters" in notes:
                spec = _spec(notes["adapters"][name])
            else:
                spec = _spec({"ranks": [len(down)], "scales": [notes["scale"]], "dropout": notes.get("dropout", 0)})
            adapters[name] = Adapter(down, up, spec, tensors.pop(f"{name}.lora_gain", None))
    except (InputError, KeyError, TypeError) as error:
        raise damaged(Path(path), error) from None
    if not (adapters or tensors):
        raise damaged(Path(path), "it holds no adapter")
    with fitting(path):
        if missing := [name for name in task_weights(model) if name not in tensors]:
            raise InputError(f"{missing[0]} is absent there. {SAME_HEAD}")
        return with_adapters(model, adapters, tensors)


def _spec(saved: Mapping[str, Any]) -> LoraSpec:
    ranks = tuple(check_integer("rank", rank, 0) for rank in saved["ranks"])
    scales = tuple(check_number("scale", scale) for scale in saved["scales"])
    kinds = tuple(check_integer("kind", size, 1) for size in saved.get("kinds", ()))
    if not len(ranks) == len(scales) == (len(kinds) or 1):
        raise InputError("an adapter's ranks, scales and kinds differ in number")
    return LoraSpec(ranks, scales, check_dropout("dropout", saved["dropout"]), kinds)
