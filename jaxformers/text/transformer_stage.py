"""Where a sentence-transformers checkpoint keeps its transformer, and what it says about it."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles

# In the order in which sentence-transformers tries them.
SETTINGS_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_NEW_NAMES = {"model_args": "model_kwargs", "tokenizer_args": "processor_kwargs", "config_args": "config_kwargs"}


class TransformerStage(NamedTuple):
    prefix: str  # Goes before the names of the config, weights and tokenizer files: "" or "0_Transformer/".
    settings: dict[str, Any]  # With model_args, tokenizer_args and config_args under their new names.
    file: str | None  # Where the settings are from, for messages.


def transformer_stage(files: ModelFiles) -> TransformerStage:
    """A checkpoint that is not from sentence-transformers has no prefix and no settings."""
    modules = files.json("modules.json", list, optional=True)
    prefix = _prefix(files, modules)
    # Each name can cost a request to the Hub, so the older ones are tried for sentence models alone.
    for name in SETTINGS_FILES if modules else SETTINGS_FILES[:1]:
        settings = files.json(prefix + name, optional=True)
        if not settings:
            continue
        for old, new in _NEW_NAMES.items():
            key = old if old in settings else new
            if not isinstance(settings.get(key) or {}, dict):
                raise CheckpointError(f"In {prefix}{name} of {files.name}, {key} should be a JSON object.")
            if key in settings:
                settings[new] = settings.pop(key) or {}
        return TransformerStage(prefix, settings, prefix + name)
    return TransformerStage(prefix, {}, None)


def _prefix(files: ModelFiles, modules: list[Any]) -> str:
    first = modules[0] if modules else None
    if not isinstance(first, dict) or not str(first.get("type")).endswith("Transformer"):
        return ""
    path = first.get("path") or ""
    if not isinstance(path, str) or path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise CheckpointError(f"modules.json of {files.name} names the path {path!r}, which is outside its folder.")
    return "".join(f"{part}/" for part in PurePosixPath(path).parts)
