"""`jf.init`."""

from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxformers.checkpoints.names import saved_weights
from jaxformers.checkpoints.reading.assembly import empty_model, read_config, read_tower_config, written_or_typed
from jaxformers.checkpoints.reading.filling import fill
from jaxformers.checkpoints.reading.loading import dtype_name, model_stage
from jaxformers.checkpoints.reading.processors import with_processor
from jaxformers.errors import InputError, check_choice
from jaxformers.hub.sources import MANIFEST, Source, is_saved, open_source
from jaxformers.models.config import Config
from jaxformers.models.model import Model, with_vision
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import QUANTIZED, check_key


def init(config: Mapping[str, Any] | Source, *, key: Array, head: str | None = None, dtype: str | None = None) -> Model:
    """A model with random weights, drawn from the distributions that transformers uses.

    Args:
        config: A dict with a `model_type` and any other keys of `config.json`; or a name or folder that has one.
        head: A head's name, or None for the backbone alone.
        dtype: "float32", the default, "bfloat16" or "float16".

    >>> config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 100}
    >>> jf.init(config, key=jax.random.key(0), head="causal-lm")([[1, 2, 3]]).logits.shape
    (1, 3, 100)
    """
    check_key(key)
    if (dtype := dtype_name(dtype)) in QUANTIZED:
        raise InputError(f"{dtype} needs calibrating. Call jf.quantize on the float model.")
    parsed, tower = _read(config)
    check_choice("head", head, dict.fromkeys((None, "embedding", *ARCHITECTURES[parsed.model_type].heads)))
    model = _drawn(parsed, head, key, dtype)
    if tower is None or head is None:
        return model
    return with_vision(model, _drawn(tower, head, jax.random.fold_in(key, 2**31), dtype))


def _drawn(config: Config, head: str | None, key: Array, dtype: str | None) -> Model:
    model = empty_model(config, head, None, has_pooler=head is None, implementation=None)
    plan = saved_weights(model)
    keys = {path: jax.random.fold_in(key, index) for index, path in enumerate(plan)}
    fill(model, plan, {}, keys, dtype or "float32", "A new model")
    return model


def _read(config: Mapping[str, Any] | Source) -> tuple[Config, Config | None]:
    """With that of an image tower, if there is one."""
    if isinstance(config, Mapping):
        given, typed = written_or_typed(config)
        return read_config(given, typed, "jf.init"), read_tower_config(given, "jf.init")
    files = open_source(config)
    prefix = "" if is_saved(files) else model_stage(files).prefix
    given = files.json(MANIFEST).get("config", {}) if is_saved(files) else files.json(f"{prefix}config.json")
    parsed, tower = read_config(given, None, files.name), read_tower_config(given, files.name)
    return with_processor(parsed, files, prefix), tower and with_processor(tower, files, prefix)
