"""Where a model was loaded from, which an adapter that is saved for PEFT names as its base."""

from dataclasses import dataclass, field

from jaxformers.hub.sources import ModelFiles
from jaxformers.models.model import Model


@dataclass(frozen=True)
class Origin:
    """All origins are equal, so that models of one shape share their compiled programs."""

    name: str | None = field(default=None, compare=False)
    revision: str | None = field(default=None, compare=False)

    @classmethod
    def of_files(cls, files: ModelFiles) -> "Origin":
        if files.weights or files.subfolder.parts:  # PEFT's config cannot name either.
            return cls()
        return cls(files.name, files.revision) if files.snapshot else cls(str(files.folder.resolve()))


def origin_of(model: Model) -> Origin:
    return getattr(model, "origin", Origin())


def set_origin(model: Model, origin: Origin) -> None:
    model.origin = origin  # type: ignore[attr-defined]
