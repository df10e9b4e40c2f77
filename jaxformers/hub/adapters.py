"""Finding the model that a PEFT adapter belongs on."""

from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import ModelFiles, open_source

ADAPTER_CONFIG = "adapter_config.json"


def named_base(adapter: ModelFiles, prefix: str = "") -> ModelFiles | None:
    """The files of the model that an adapter's config names. None if it names none, or if this is no adapter."""
    settings = adapter.json(prefix + ADAPTER_CONFIG, optional=True)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name:
        return None
    if adapter.snapshot is None and str(name).startswith("..") and (adapter.folder / name).is_dir():
        return open_source((adapter.folder / name).resolve())  # As `save_lora` names a folder.
    try:
        return open_source(name, None if revision is None else str(revision))
    except CheckpointError as error:
        raise CheckpointError(
            f"{adapter.name} is an adapter for {name!r}, which cannot be opened. {error} "
            f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}, or use jf.training.load_lora(model, ...)."
        ) from None
