"""Where a model was loaded from, which an adapter that is saved for PEFT names as its base."""

import os
from dataclasses import dataclass, field
from pathlib import Path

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

    def name_from(self, folder: Path) -> str | None:
        """A Hub name, or the way to the base from an adapter's folder. Adapters get published, so no whole path."""
        if self.name is None or not (base := Path(self.name)).is_absolute():
            return self.name
        folder = folder.resolve()
        shared = next((parent for parent in (base, *base.parents) if folder.is_relative_to(parent)), None)
        if shared is None or shared == shared.parent or shared in Path.home().parents:
            return None  # The way there would spell out the whole path, or the user's name.
        return Path(os.path.relpath(base, folder)).as_posix()


def origin_of(model: Model) -> Origin:
    return getattr(model, "origin", Origin())


def set_origin(model: Model, origin: Origin) -> None:
    model.origin = origin  # type: ignore[attr-defined]
