"""Reading a sentence-transformers folder, in its older form or today's."""

import dataclasses
from typing import Any

from jaxformers.checkpoints.names import dense_stage_name
from jaxformers.checkpoints.reading.formats import list_tensors
from jaxformers.checkpoints.tensors import Tensor
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import ModelFiles
from jaxformers.models.embedding import Dense, Normalize, Recipe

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
_ON_THE_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}
_SETTINGS = "config_sentence_transformers.json"


def has_recipe(files: ModelFiles) -> bool:
    """Cross-encoders are saved with a modules.json too, but what they have is a classifier."""
    return "modules.json" in files and files.json(_SETTINGS, optional=True).get("model_type") != "CrossEncoder"


def read_recipe(files: ModelFiles, model_limit: int) -> tuple[Recipe, list[Tensor]]:
    """The recipe, and the tensors of its dense stages."""
    modules = [_describe(module) for module in files.json("modules.json", list)]
    for kind, _ in modules:
        check_choice("sentence-transformers stage", kind, ("Transformer", "Pooling", "Dense", "Normalize", "Dropout"))
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"] or modules[0][1]:
        raise InputError("modules.json must start with a Transformer in the top folder, and then a Pooling.")

    stages: list[Dense | Normalize] = []
    tensors: list[Tensor] = []
    for kind, folder in modules[2:]:
        check_choice("stage after the pooling", kind, ("Dense", "Normalize", "Dropout"))
        settings = files.json(f"{folder}config.json", optional=kind != "Dense") if folder else {}
        _require(settings, _ON_THE_VECTOR | {"use_residual": False})
        if kind == "Dense":
            prefix = dense_stage_name(sum(isinstance(stage, Dense) for stage in stages)).removesuffix("linear")
            tensors += [dataclasses.replace(t, name=prefix + t.name) for t in list_tensors(files, folder)]
            stages.append(_dense(settings))
        elif kind == "Normalize":
            stages.append(Normalize())

    pooling, settings = files.json(f"{modules[1][1]}config.json"), files.json(_SETTINGS, optional=True)
    _require(settings, {"truncate_dim": None})
    prompts = settings.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise InputError(f"prompts in {_SETTINGS} must map names to texts.")
    check_choice("default_prompt_name", settings.get("default_prompt_name"), (None, *prompts))
    recipe = Recipe(
        poolings=_poolings(pooling),
        stages=tuple(stages),
        max_length=min(_length_limit(files, model_limit), model_limit),
        include_prompt=bool(pooling.get("include_prompt", True)),
        prompts=tuple((name, text or "") for name, text in prompts.items()),
        default_prompt_name=settings.get("default_prompt_name"),
        similarity=str(settings["similarity_fn_name"]) if settings.get("similarity_fn_name") else None,
    )
    return recipe, tensors


def _describe(module: Any) -> tuple[str, str]:
    """A stage's kind, and its folder with a closing slash."""
    if not isinstance(module, dict) or not all(isinstance(module.get(key), str) for key in ("type", "path")):
        raise InputError("Each entry of modules.json must have a type and a path.")
    own = module["type"].startswith("sentence_transformers.")
    return module["type"].rpartition(".")[2] if own else module["type"], module["path"] and module["path"] + "/"


def _require(settings: dict[str, Any], implemented: dict[str, Any]) -> None:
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


def _length_limit(files: ModelFiles, default: int) -> int:
    transformer = files.json("sentence_bert_config.json", optional=True)
    _require(transformer, _PLAIN_TRANSFORMER)
    if transformer.get("max_seq_length") is not None:
        return check_integer("max_seq_length", transformer["max_seq_length"], 1)
    limit = files.json("tokenizer_config.json", optional=True).get("model_max_length")
    return default if limit is None or isinstance(limit, float) else check_integer("model_max_length", limit, 1)
