"""Reading a sentence-transformers folder, in its older form or today's."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxformers.checkpoints.names import stage_prefixes
from jaxformers.checkpoints.reading.formats import list_tensors
from jaxformers.checkpoints.reading.keys import check_keys
from jaxformers.checkpoints.reading.retrieval import (
    STANFORD_FILE,
    STANFORD_WEIGHT,
    as_pylate,
    read_colbert,
    read_logit_score,
    read_splade,
    with_markers,
)
from jaxformers.checkpoints.tensors import Tensor
from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.hub.sources import ModelFiles
from jaxformers.models.config import Config
from jaxformers.models.embedding import Dense, Norm, Normalize, Recipe, Stage
from jaxformers.text.transformer_stage import TransformerStage

SETTINGS = "config_sentence_transformers.json"
# Ours, today's and the older name of each pooling, in the order in which the older form joins them.
POOLING_NAMES = (
    ("first", "cls", "pooling_mode_cls_token"),
    ("max", "max", "pooling_mode_max_tokens"),
    ("mean", "mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_length", "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weighted_mean", "weightedmean", "pooling_mode_weightedmean_tokens"),
    ("last", "lasttoken", "pooling_mode_lasttoken"),
)
DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
}
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_OTHER_STAGES = ("SpladePooling", "MultiVectorMask", "LogitScore")
_SAME_STAGES = {"MLMTransformer": "Transformer", "pylate.models.Dense.Dense": "Dense"}
_VECTOR, _TOKENS = "sentence_embedding", "token_embeddings"
# For each task of a Transformer stage: the model's output that it reads, and the name that it passes it on under.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "fill-mask": ("logits", _TOKENS),
    "text-generation": ("logits", "causal_logits"),
}


class _Module(NamedTuple):
    kind: str
    folder: str  # With a closing slash.


def recipe_head(files: ModelFiles, stage: TransformerStage) -> str | None:
    """The head that the folder's stages make, if it has any."""
    if "modules.json" not in files:
        return None
    kind = files.json(SETTINGS, optional=True).get("model_type")
    if kind != "CrossEncoder":
        return "masked-lm" if kind == "SparseEncoder" else "embedding"
    return "causal-lm" if stage.settings.get("transformer_task") == "text-generation" else "sequence-classification"


def cross_encoder_keys(files: ModelFiles) -> dict[str, Any]:
    """What a cross-encoder's files add to its config, so that it travels with the model."""
    keys: dict[str, Any] = {}
    if activation := files.json(SETTINGS).get("activation_fn"):
        keys["sentence_transformers"] = {"activation_fn": activation}  # Where older folders keep it.
    try:
        last = _modules(files)[-1]
        if last.kind == "Dense":
            keys["num_labels"] = _dense(files.json(f"{last.folder}config.json")).outputs
    except InputError:
        pass  # `read_recipe` reports it, unless only the backbone is wanted.
    return keys


def read_recipe(files: ModelFiles, stage: TransformerStage, config: Config) -> tuple[Recipe | None, list[Tensor]]:
    """The recipe, and the tensors of its stages. A cross-encoder that is only a classifier has none."""
    with _following(files):
        return _read(files, stage, config)


def read_stanford(files: ModelFiles, config: Config, weight: Tensor) -> tuple[Recipe, list[Tensor]]:
    """ColBERT as its authors store it, with its last product among the backbone's tensors."""
    with _following(files):
        settings = as_pylate(files.json(STANFORD_FILE, optional=True))
        limit = min(_tokenizer_limit(files, TransformerStage("", {}, None)) or config.max_length, config.max_length)
        recipe = Recipe(
            poolings=(),
            stages=(Dense(weight.shape[0], "identity", False), Normalize()),
            max_length=limit,
            prompts=tuple(with_markers({}, settings).items()),
            kind=read_colbert(settings, {}, None, config.max_length),
        )
    return recipe, [dataclasses.replace(weight, name=f"dense.0.{STANFORD_WEIGHT}")]


@contextlib.contextmanager
def _following(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise CheckpointError(
            f"The sentence-transformers recipe of {files.name} cannot be followed: {error} "
            "Pass head=None for the backbone alone."
        ) from None


def _read(files: ModelFiles, stage: TransformerStage, config: Config) -> tuple[Recipe | None, list[Tensor]]:
    settings, modules, model_limit = files.json(SETTINGS, optional=True), _modules(files), config.max_length
    types = (None, "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder", "ColBERT")
    check_choice("model_type", settings.get("model_type"), types)
    scores, is_sparse = (settings.get("model_type") == name for name in ("CrossEncoder", "SparseEncoder"))
    is_colbert = settings.get("model_type") in types[-2:] or "query_prefix" in settings
    kinds = [module.kind for module in modules]
    has_classifier, has_logits = (scores and kinds == ["Transformer", *rest] for rest in ([], ["LogitScore"]))
    second = "SpladePooling" if is_sparse else "Dense" if is_colbert else "Pooling"
    if not (has_classifier or has_logits) and kinds[:2] != ["Transformer", second]:
        raise InputError(f"modules.json must start with a Transformer and a {second}, not {' and '.join(kinds[:2])}.")
    tasks = {"sequence-classification": has_classifier, "text-generation": has_logits, "fill-mask": is_sparse}
    _check_transformer(stage, next(filter(tasks.get, tasks), "feature-extraction"))
    if not is_colbert:
        _require(stage.settings, query_length=None, document_length=None, query_expansion=None)
    call = _tokenizer_call(stage)

    limit = _stage_limit(stage, call)
    if limit is None and not scores:  # A cross-encoder's runner asks its tokenizer.
        limit = _tokenizer_limit(files, stage) or model_limit
    recipe = Recipe(
        poolings=(),
        max_length=None if limit is None else min(limit, model_limit),
        prompts=_prompts(settings),
        default_prompt_name=settings.get("default_prompt_name"),
    )
    if has_classifier:
        adds_something = recipe.prompts or recipe.max_length or stage.settings.get("do_lower_case")
        return recipe if adds_something else None, []
    if has_logits:
        kind = read_logit_score(_stage_settings(files, modules[1]), stage.settings, config.vocab_size)
        return dataclasses.replace(recipe, kind=kind), []
    if not scores:
        width, similarity = settings.get("truncate_dim"), settings.get("similarity_fn_name")
        width = None if width is None else check_integer("truncate_dim", width, 1)
        recipe = dataclasses.replace(recipe, truncate_dim=width, similarity=str(similarity) if similarity else None)
    if is_sparse:
        check_choice("stage after SpladePooling", next(iter(kinds[2:]), None), (None,))
        return dataclasses.replace(recipe, truncate_dim=None, kind=read_splade(_stage_settings(files, modules[1]))), []
    if is_colbert:
        return _colbert(files, stage, settings, modules[1:], recipe, model_limit)

    pooling = _stage_settings(files, modules[1])
    include_prompt = bool(pooling.get("include_prompt", True))
    if not include_prompt and (call.get("padding") == "max_length" or call.get("pad_to_multiple_of")):
        raise InputError(
            "With include_prompt=False, padding='max_length' or pad_to_multiple_of in processing_kwargs makes "
            "sentence-transformers take padding for part of the prompt. Remove it."
        )
    stages, tensors = _stages(files, modules[2:], scores)
    return dataclasses.replace(
        recipe, poolings=_poolings(pooling), stages=stages, include_prompt=include_prompt
    ), tensors


def _colbert(
    files: ModelFiles,
    stage: TransformerStage,
    settings: dict[str, Any],
    modules: list[_Module],
    recipe: Recipe,
    limit: int,
) -> tuple[Recipe, list[Tensor]]:
    masks = [module for module in modules if module.kind == "MultiVectorMask"]
    stages, tensors = _stages(files, [module for module in modules if module not in masks[:1]], False, _TOKENS)
    mask = _stage_settings(files, masks[0]) if masks else None
    if settings.get("model_type") == "MultiVectorEncoder":
        mask = mask or {}
    else:
        stages += (Normalize(),)
    kind = read_colbert(settings, stage.settings, mask, limit)
    prompts = tuple(with_markers(dict(recipe.prompts), settings).items())
    return dataclasses.replace(recipe, stages=stages, prompts=prompts, kind=kind), tensors


def _modules(files: ModelFiles) -> list[_Module]:
    entries = files.json("modules.json", list)
    if not entries:
        raise InputError("modules.json is empty.")
    modules = []
    for entry in entries:
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
            raise InputError("Each entry of modules.json must have a type and a path.")
        own = entry["type"].startswith("sentence_transformers.")
        kind = entry["type"].rpartition(".")[2] if own else entry["type"]
        kind = _SAME_STAGES.get(kind, kind)
        check_choice("sentence-transformers stage", kind, ("Transformer", "Pooling", *_AFTER_POOLING, *_OTHER_STAGES))
        modules.append(_Module(kind, entry["path"] and entry["path"] + "/"))
    names = [str(entry["name"]) for entry in entries if "name" in entry]
    if len(set(names)) < len(names):
        raise InputError("Two stages in modules.json have one name, so sentence-transformers would drop one.")
    return modules


def _check_transformer(stage: TransformerStage, task: str) -> None:
    check_keys("sentence_bert_config.json", stage.settings, f"{stage.file}")
    for group in ("model_kwargs", "config_kwargs"):
        check_keys(group, stage.settings.get(group, {}), f"{group} in {stage.file}")
    read, passed_on = _TASKS[task]
    modalities = {"text": {"method": "forward", "method_output_name": read}}
    given = stage.settings.get("modality_config")
    if task == "text-generation" and isinstance(given, dict) and isinstance(given.get("message"), dict):
        modalities["message"] = given["message"] | modalities["text"]
    _require(stage.settings, transformer_task=task, module_output_name=passed_on, modality_config=modalities)


def _tokenizer_call(stage: TransformerStage) -> dict[str, Any]:
    """The arguments that the stage passes each time that it calls its tokenizer."""
    groups = stage.settings.get("processing_kwargs") or {}
    if not isinstance(groups, dict) or not all(isinstance(groups.get(key) or {}, dict) for key in ("text", "common")):
        raise InputError(f"processing_kwargs in {stage.file} must map 'text' and 'common' to JSON objects.")
    call = (groups.get("text") or {}) | (groups.get("common") or {})
    check_keys("processing_kwargs.text", call, f"processing_kwargs in {stage.file}")
    return call


def _stage_limit(stage: TransformerStage, call: dict[str, Any]) -> int | None:
    strongest_first = (
        (call, "max_length"),
        (stage.settings.get("processor_kwargs", {}), "model_max_length"),
        (stage.settings, "max_seq_length"),
    )
    return next(filter(None, (_length(settings, key) for settings, key in strongest_first)), None)


def _tokenizer_limit(files: ModelFiles, stage: TransformerStage) -> int | None:
    settings = files.json(f"{stage.prefix}tokenizer_config.json", optional=True)
    return _length(settings, "model_max_length" if "model_max_length" in settings else "max_len")


def _length(settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    if isinstance(value, float) and value >= 1:  # transformers writes 1e30 for no limit.
        return int(min(value, 2**31))
    return None if value is None else check_integer(key, value, 1)


def _prompts(settings: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise InputError(f"prompts in {SETTINGS} must map names to texts.")
    check_choice("default_prompt_name", settings.get("default_prompt_name"), (None, *prompts))
    return tuple((name, text or "") for name, text in prompts.items())


def _stage_settings(files: ModelFiles, module: _Module) -> dict[str, Any]:
    file, optional = f"{module.folder}config.json", module.kind not in ("Pooling", "Dense")
    settings = files.json(file, optional=optional) if module.folder else {}
    check_keys(module.kind, settings, file)
    return settings


def _stages(
    files: ModelFiles, modules: list[_Module], scores: bool, reads: str = _VECTOR
) -> tuple[tuple[Stage, ...], list[Tensor]]:
    """What follows the pooling. With `scores`, it ends in the dense stage that gives them."""
    stages: list[Stage] = []
    tensors: list[Tensor] = []
    gives_scores = False
    for index, module in enumerate(modules):
        check_choice("stage after the pooling", module.kind, _AFTER_POOLING)
        settings = _stage_settings(files, module)
        may_score = scores and module.kind == "Dense" and index == len(modules) - 1
        gives_scores = may_score and settings.get("module_output_name") == "scores"
        _require(settings, module_input_name=reads, module_output_name="scores" if gives_scores else reads)
        if module.kind == "Normalize":
            stages.append(Normalize())
        elif module.kind != "Dropout":
            stages.append(_dense(settings) if module.kind == "Dense" else Norm())
            prefix = stage_prefixes(stages)[-1]
            tensors += [dataclasses.replace(t, name=prefix + t.name) for t in list_tensors(files, module.folder)]
    if scores and not gives_scores:
        raise InputError("A cross-encoder that pools must end in a Dense stage with module_output_name='scores'.")
    return tuple(stages), tensors


def _require(settings: dict[str, Any], **implemented: Any) -> None:
    for key, value in implemented.items():
        if settings.get(key) is not None:
            check_choice(key, settings[key], (value,))


def _dense(settings: dict[str, Any]) -> Dense:
    activation = settings.get("activation_function", "torch.nn.modules.activation.Tanh")
    check_choice("activation_function", activation, DENSE_ACTIVATIONS)
    outputs = check_integer("out_features", settings.get("out_features"), 1)
    return Dense(outputs, DENSE_ACTIVATIONS[activation], bool(settings.get("bias", True)))


def _poolings(settings: dict[str, Any]) -> tuple[str, ...]:
    modes = settings.get("pooling_mode")
    if not modes:
        return tuple(ours for ours, _, flag in POOLING_NAMES if settings.get(flag)) or ("mean",)
    known = {theirs: ours for ours, theirs, _ in POOLING_NAMES}
    modes = modes if isinstance(modes, list) else [modes]
    for mode in modes:
        check_choice("pooling_mode", mode, known)
    return tuple(known[mode] for mode in modes)
