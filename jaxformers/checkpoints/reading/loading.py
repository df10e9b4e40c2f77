"""`jf.load`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxformers.checkpoints.origin import Origin
from jaxformers.checkpoints.reading.assembly import Checkpoint, assemble, read_config, written_or_typed
from jaxformers.checkpoints.reading.calibrated import WatchedFiles, calibrated
from jaxformers.checkpoints.reading.formats import has_weights, list_tensors, weights_file
from jaxformers.checkpoints.reading.generation import read_generation, with_generation, with_special_ids
from jaxformers.checkpoints.reading.peft.applying import with_peft
from jaxformers.checkpoints.reading.peft.base import base_for
from jaxformers.checkpoints.reading.peft.files import open_adapter
from jaxformers.checkpoints.reading.processors import with_processor
from jaxformers.checkpoints.reading.recipes import cross_encoder_keys, read_recipe, read_stanford, recipe_head
from jaxformers.checkpoints.reading.retrieval import STANFORD_CLASS, STANFORD_WEIGHT
from jaxformers.checkpoints.reading.saved import open_saved
from jaxformers.checkpoints.reading.torchscript import Traced, read_traced
from jaxformers.checkpoints.reading.traced_config import check_family, config_source, needs_config, traced_keys
from jaxformers.checkpoints.reading.turbo import npz_config
from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.hub.adapters import ADAPTER_CONFIG, named_base
from jaxformers.hub.sources import ModelFiles, Source, is_saved, open_source
from jaxformers.kernels.backends import Implementation, check_model_implementation
from jaxformers.models.model import Model
from jaxformers.models.registry import ARCHITECTURES, WHOLES
from jaxformers.models.weights import DTYPES, QUANTIZED, cast
from jaxformers.quantization.quantize import warn_if_slow
from jaxformers.text.loading import has_tokenizer, tokenizer_files, tokenizer_from
from jaxformers.text.tokenizer import Tokenizer
from jaxformers.text.transformer_stage import TransformerStage, transformer_stage

_CLASSIFIERS = ("sequence-classification", "token-classification", "image-classification")


def load(
    source: Source,
    *,
    head: str | None = "auto",
    dtype: str | None = None,
    config: Mapping[str, Any] | Source | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    num_labels: int | None = None,
    key: Array | None = None,
    mesh: Mesh | None = None,
    implementation: Implementation | None = None,
) -> Model:
    """Load a model from a Hugging Face name, a folder, a TorchScript file or a TurboTransformers `.npz` file.

    A PEFT adapter's name or folder gives its base model with the adapter on it.

    Args:
        head: "auto" for the checkpoint's own, None for the backbone alone, or a head's name.
        dtype: "float32", "bfloat16", "float16", "int8" or "int4". The last two calibrate once, and keep the
            result in the user's cache. The default is float32, but a folder from `jf.save` loads as it was saved.
        config: Keys of the checkpoint's config to override. A TorchScript file has no config, so it needs a
            whole one: a dict, a JSON file, or the name or folder of the model that was traced.
        revision: A branch, tag or commit on the Hub.
        subfolder: Where the model is in `source`, such as a diffusion pipeline's "text_encoder".
        num_labels: Starts a classifier with so many labels, unless the checkpoint has one. It classifies whole
            texts, unless `head` or the checkpoint says tokens. Its weights are drawn from `key`, or else seed 0.
        key: Initialises a head that the checkpoint lacks. With it, `config` may also give a larger `vocab_size`,
            which adds new rows, or fewer layers, which keeps the first ones.
        mesh: Its axis "data" splits rows, and its axis "model" splits weights. Either may be absent.
        implementation: None for the fastest kernels that work; a named back end runs or raises.

    >>> jf.load("openai-community/gpt2").head_name
    'causal-lm'
    """
    dtype = dtype_name(dtype)
    check_model_implementation(implementation)
    files = open_source(source, revision, subfolder)
    described = None
    if files.is_traced:
        described, config = config, None
    elif not isinstance(config, Mapping | None):
        raise InputError(
            f"config must be a dict of keys to override, not {type(config).__name__}. "
            "Only a TorchScript file takes its config from elsewhere."
        )
    if num_labels is not None:
        check_choice("With num_labels, head", head, ("auto", *_CLASSIFIERS))
        config = {**(config or {}), "num_labels": check_integer("num_labels", num_labels, 1)}
        key = jax.random.key(0) if key is None else key
    checkpoint = open_checkpoint(files, config, described)
    if num_labels is not None and head == "auto":
        usual = "sequence-classification" if checkpoint.config.vocab_size else "image-classification"
        head = checkpoint.head if checkpoint.head in _CLASSIFIERS else usual
    calibrates = dtype in QUANTIZED and checkpoint.saved_dtype not in (dtype, "int4") and checkpoint.config.vocab_size
    text_files = tokenizer_files_for(source, described, revision, subfolder) if calibrates else files
    if calibrates and not has_tokenizer(text_files):
        raise CheckpointError(
            f"{files.name} has no tokenizer to calibrate {dtype} with. Load it in float32, and give jf.quantize "
            "a tokenizer= or batches of token ids."
        )
    model = read_model(checkpoint, head, dtype, key, implementation, mesh, config or ())
    # With a key, some weights may be random.
    origin = checkpoint if key is None else None
    return with_dtype(model, dtype, lambda: tokenizer_from(text_files) if calibrates else None, origin)


def read_model(checkpoint: Checkpoint, head: str | None, dtype: str | None, *more: Any, **named: Any) -> Model:
    """What `assemble` gives, by default in the saved type. To be quantized, it must go on to `with_dtype`."""
    check_conversion(checkpoint.saved_dtype, dtype)
    model = assemble(checkpoint, head, dtype or checkpoint.saved_dtype or "float32", *more, **named)
    if model.dtype in QUANTIZED:
        warn_if_slow()
    return model if checkpoint.adapter is None else with_peft(model, checkpoint.adapter)


def open_checkpoint(
    files: ModelFiles, overrides: Mapping[str, Any] | None = None, described: Mapping[str, Any] | Source | None = None
) -> Checkpoint:
    """`described` is the config of a TorchScript file."""
    watched = WatchedFiles(**vars(files))
    if files.is_traced:
        checkpoint = _open_traced(watched, described, overrides)
    elif not files.weights and not is_saved(watched) and _is_adapter(watched):
        checkpoint = _open_adapted(watched, overrides)
    else:
        checkpoint = dataclasses.replace(_open(watched, overrides), origin=Origin.of_files(files))
    return dataclasses.replace(checkpoint, read_from=dict(watched.opened))


def tokenizer_files_for(source: Source, config: Any, revision: str | None, subfolder: str | None) -> ModelFiles:
    """A TorchScript file has the tokenizer of the model that gives its config."""
    if isinstance(config, str | os.PathLike) and isinstance(model := config_source(config), str | os.PathLike):
        return tokenizer_files(model)
    return tokenizer_files(source, revision, subfolder)


def _open_traced(files: ModelFiles, described: Any, overrides: Mapping[str, Any] | None) -> Checkpoint:
    traced = read_traced(files.path(weights_file(files)))
    if described is None:
        raise needs_config(files.name, traced)
    if isinstance(source := config_source(described), Mapping):
        given, typed = written_or_typed(source)
        given = {**given, **traced_keys(traced)}
        config = read_config(given, {**typed, **(overrides or {})}, files.name)
        checkpoint = Checkpoint.from_pytorch(files.name, config, traced.tensors, given)
    else:
        model_files = open_source(source)
        checkpoint = dataclasses.replace(_open_pytorch(model_files, overrides, model_files, traced), name=files.name)
    check_family(files.name, traced, checkpoint.config)
    return checkpoint


def _is_adapter(files: ModelFiles) -> bool:
    return model_stage(files).prefix + ADAPTER_CONFIG in files


def _open_adapted(files: WatchedFiles, overrides: Mapping[str, Any] | None) -> Checkpoint:
    prefix = model_stage(files).prefix
    adapter = open_adapter(files, prefix)
    # Like transformers, take a whole model that lies beside the adapter before the one that its config names.
    base: ModelFiles = files
    if f"{prefix}config.json" not in files or not has_weights(files, prefix):
        if (named := named_base(files, prefix)) is None:
            raise CheckpointError(
                f"{files.name} is an adapter whose {ADAPTER_CONFIG} has no base_model_name_or_path. "
                "Load its base model, and use jf.training.load_lora(model, ...)."
            )
        base = WatchedFiles(**vars(named), opened=files.opened)
        if _is_adapter(base):
            raise CheckpointError(f"The base of the adapter {files.name}, {base.name}, is an adapter too.")

    def open_base(changes: Mapping[str, Any]) -> Checkpoint:
        chosen = {**changes, **(overrides or {})} if changes else overrides
        # sentence-transformers saves a recipe beside the adapter.
        return _open_pytorch(base, chosen, files) if "modules.json" in files else _open(base, chosen)

    return dataclasses.replace(base_for(adapter, open_base), origin=Origin.of_files(base))


def _open(files: ModelFiles, overrides: Mapping[str, Any] | None) -> Checkpoint:
    if not files.weights and is_saved(files):
        return open_saved(files, overrides)
    if files.weights or ("bert.npz" in files and weights_file(files) == "bert.npz"):
        tensors = list_tensors(files)
        given = npz_config(files, weights_file(files), tensors, overrides)
        return Checkpoint.from_pytorch(files.name, read_config(given, overrides, files.name), tensors)
    return _open_pytorch(files, overrides, files)


def model_stage(files: ModelFiles) -> TransformerStage:
    """Without a modules.json, sentence-transformers reads none of its other files."""
    return transformer_stage(files) if "modules.json" in files else TransformerStage("", {}, None)


def _open_pytorch(
    files: ModelFiles, overrides: Mapping[str, Any] | None, recipe_files: ModelFiles, traced: Traced | None = None
) -> Checkpoint:
    """`traced` takes the place of the weights in `files`."""
    prefix, stage = model_stage(files).prefix, model_stage(recipe_files)
    head, given = recipe_head(recipe_files, stage), files.json(f"{prefix}config.json")
    if traced is not None and traced.torch_class not in (None, *(given.get("architectures") or ())):
        head, given = None, given | traced_keys(traced)  # Any recipe is for another class.
    model_type = str(given.get("model_type"))
    family = ARCHITECTURES.get(WHOLES.get(model_type, model_type))
    generates = (
        head in (None, "causal-lm")
        and family is not None
        and not family.heads.keys().isdisjoint(("causal-lm", "seq2seq-lm"))
    )
    generation = read_generation(files, prefix, matters=generates)
    given = with_special_ids(given, generation)
    if head in ("sequence-classification", "causal-lm"):
        given |= cross_encoder_keys(recipe_files)
    config_kwargs = stage.settings.get("config_kwargs", {})
    config = with_generation(read_config(given, overrides, files.name, config_kwargs), generation)

    named = None
    if "transformers_weights" in given:
        named = {**given, **config_kwargs, **(overrides or {})}["transformers_weights"]
    config = with_processor(config, files, prefix)
    tensors = traced.tensors if traced else list_tensors(files, prefix, named)
    checkpoint = Checkpoint.from_pytorch(files.name, config, tensors, given)
    if (tower := checkpoint.vision) is not None:
        tower = dataclasses.replace(tower, config=with_processor(tower.config, files, prefix))
        checkpoint = dataclasses.replace(checkpoint, vision=tower)
    if STANFORD_CLASS in (given.get("architectures") or ()) and STANFORD_WEIGHT in checkpoint.tensors:
        weight = checkpoint.tensors.pop(STANFORD_WEIGHT)
        if head is None:
            reader = functools.partial(read_stanford, recipe_files, config, weight)
            return dataclasses.replace(checkpoint, read_recipe=reader, recipe_head="embedding")
    if head is None:
        return checkpoint
    return dataclasses.replace(
        checkpoint, read_recipe=functools.partial(read_recipe, recipe_files, stage, config), recipe_head=head
    )


def with_dtype(
    model: Model, dtype: str | None, tokenizer: Callable[[], Tokenizer | None], origin: Checkpoint | None = None
) -> Model:
    """`model` in another type. The tokenizer is asked for only if calibration needs it.

    `origin` is the checkpoint that all its weights came from, if a calibration may be cached.
    """
    dtype = dtype_name(dtype)
    check_conversion(model.dtype, dtype)
    if dtype is None or dtype == model.dtype:
        return model
    if dtype in QUANTIZED:
        return calibrated(model, dtype, tokenizer(), origin.read_from if origin else {})
    return cast(model, dtype)


def dtype_name(dtype: Any) -> str | None:
    """A supported type's name, from that name or from a NumPy or JAX type."""
    name = dtype.name if isinstance(dtype, np.dtype) else getattr(dtype, "__name__", dtype)
    check_choice("dtype", name, (None, *DTYPES))
    return name


def check_conversion(has: str | None, wanted: str | None) -> None:
    if has in QUANTIZED and wanted not in (None, has, "int4"):
        raise InputError(f"An {has} model cannot become {wanted} again. Load the checkpoint that it was made from.")
