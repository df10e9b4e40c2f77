"""A TorchScript file holds no config, so the caller gives one. It must fit what the file does tell."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformers.checkpoints.reading.torchscript import Traced
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import ModelFiles, Source
from jaxformers.models.config import Config


def needs_config(name: str, traced: Traced) -> CheckpointError:
    return CheckpointError(
        f"{name} holds the weights of a {traced.torch_class or 'model'}, but not its config. Give config= to "
        "jf.load, or --config to `jaxformers convert`: the Hugging Face name or folder of the model that was traced, "
        "its config.json, or that as a dict."
    )


def config_source(config: Any) -> Mapping[str, Any] | Source:
    """The keys, or the model that has them. A file called config.json stands for its folder."""
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"config must be a dict, a name or a path, not {type(config).__name__}. Try its to_dict().")
    file = Path(config).expanduser()
    if file.suffix.lower() != ".json":
        return config
    if not file.is_file():
        raise CheckpointError(f"There is no file {file}.")
    return file.parent if file.name == "config.json" else ModelFiles(str(file), file.parent).json(file.name)


def traced_keys(traced: Traced) -> dict[str, Any]:
    """The class that was traced decides the head, whichever the config was saved with."""
    return {"architectures": [traced.torch_class]} if traced.torch_class else {}


def check_family(name: str, traced: Traced, config: Config) -> None:
    """Relatives such as BERT and RoBERTa name their weights alike, but compute differently."""
    if traced.family and not config.model_type.replace("-", "_").startswith(traced.family):
        raise CheckpointError(
            f"{name} holds a {traced.torch_class or traced.family}, but the config is for {config.model_type}. "
            "Give the config of the model that was traced."
        )
