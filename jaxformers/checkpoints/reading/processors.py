"""preprocessor_config.json: keeping it with the model, and `jf.load_processor`."""

from typing import Any

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles, Source, open_source
from jaxformers.media.processor import Processor, processor_from
from jaxformers.models.config import Config, with_processor_file
from jaxformers.models.registry import ARCHITECTURES

PROCESSOR_FILE = "preprocessor_config.json"
_NESTED_FILE = "processor_config.json"


def load_processor(source: Source, *, revision: str | None = None, subfolder: str | None = None) -> Processor:
    """What turns sound or images into the arguments of the model of a Hugging Face name or a folder.

    Call it with one clip or image, or a list of them.

    >>> jf.load_processor("openai/whisper-tiny")(np.zeros(16_000))["input_features"].shape
    (1, 80, 3000)
    """
    files = open_source(source, revision, subfolder)
    if (settings := _read(files, "")) is None:
        files.require(PROCESSOR_FILE)
        raise CheckpointError(f"{PROCESSOR_FILE} of {files.name} cannot be fetched.")
    return processor_from(settings, files.name)


def with_processor(config: Config, files: ModelFiles, prefix: str = "") -> Config:
    """`config`, carrying the file. Only a runner needs it, and says so if it is missing."""
    if ARCHITECTURES[config.model_type].reads == "input_ids":
        return config
    return with_processor_file(config, _read(files, prefix))


def _read(files: ModelFiles, prefix: str) -> dict[str, Any] | None:
    """transformers 5 writes a whole processor's settings into one file, and prefers that."""
    nested = files.json(prefix + _NESTED_FILE) if files.can_get(prefix + _NESTED_FILE) else {}
    settings = nested.get("image_processor") or nested.get("feature_extractor")
    if not isinstance(settings, dict):
        if not files.can_get(prefix + PROCESSOR_FILE):
            return None
        settings = files.json(prefix + PROCESSOR_FILE)
    settings.pop("mel_filters", None)  # Large, and worked out anew by every reader.
    return settings
