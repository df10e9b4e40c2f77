"""`jf.init`."""

from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array

from jaxformers.checkpoints.names import saved_weights
from jaxformers.checkpoints.reading.assembly import empty_model, read_config
from jaxformers.checkpoints.reading.filling import fill
from jaxformers.checkpoints.reading.loading import dtype_name, model_stage
from jaxformers.errors import InputError, check_choice
from jaxformers.hub.sources import MANIFEST, Source, is_saved, open_source
from jaxformers.models.config import Config
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import QUANTIZED, check_key

_WRITTEN_BY_A_LIBRARY = {"architectures", "transformers_version", "text_config"}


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
    parsed = _read(config)
    check_choice("head", head, dict.fromkeys((None, "embedding", *ARCHITECTURES[parsed.model_type].heads)))
    model = empty_model(parsed, head, None, has_pooler=head is None, implementation=None)
    plan = saved_weights(model)
    keys = {path: jax.random.fold_in(key, index) for index, path in enumerate(plan)}
    fill(model, plan, {}, keys, dtype or "float32", "A new model")
    return model


def _read(config: Mapping[str, Any] | Source) -> Config:
    if not isinstance(config, Mapping):
        files = open_source(config)
        if is_saved(files):
            return read_config(files.json(MANIFEST).get("config", {}), None, files.name)
        return read_config(files.json(f"{model_stage(files).prefix}config.json"), None, files.name)
    # A config that a library wrote holds keys that mean nothing here. In one typed by hand, they are mistakes.
    if _WRITTEN_BY_A_LIBRARY & config.keys():
        return read_config(config, None, "jf.init")
    return read_config({}, config, "jf.init")
