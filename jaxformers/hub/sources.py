"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from jaxformers.errors import CheckpointError

if TYPE_CHECKING:
    from jaxformers.hub.snapshots import Snapshot

Source = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. Those on the Hub are downloaded when first asked for."""

    name: str
    folder: Path
    weights: str | None = None
    """Set when the source is a single `.npz` file in `folder`."""
    snapshot: "Snapshot | None" = None
    """Set when the source is on the Hub."""

    def __contains__(self, file: str) -> bool:
        """Whether the file can be read. One that the model may have, but that cannot be fetched, gives a warning."""
        # Path.is_file raises for a name that is too long, which a damaged index can hold.
        if os.path.isfile(self.folder / file):  # noqa: PTH113
            return True
        return self.snapshot is not None and _is_inside(file) and self.snapshot.offers(self.folder / file)

    def require(self, file: str) -> None:
        if not _is_inside(file):
            raise CheckpointError(f"{self.name} names the file {file!r}, which is outside its folder.")
        exists = self.snapshot.has(self.folder / file) if self.snapshot else file in self
        if not exists:
            raise CheckpointError(f"{self.name} has no file {file}.")

    def path(self, file: str) -> Path:
        self.require(file)
        path = self.folder / file
        if self.snapshot and not path.is_file():
            self.snapshot.download(path)
        with path.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        return path

    def text(self, file: str) -> str:
        path = self.path(file)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} is not UTF-8 text: {error}.") from None

    def json(self, file: str, kind: type = dict, *, optional: bool = False) -> Any:
        """A parsed JSON file whose top level is a `kind`. A missing optional file reads as empty."""
        if optional and file not in self:
            return kind()
        text = self.text(file)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.folder / file} is not valid JSON: {error}.") from None
        if not isinstance(content, kind):
            raise CheckpointError(f"{self.folder / file} should hold a JSON {kind.__name__}.")
        return content


def open_source(source: Source, revision: str | None = None) -> ModelFiles:
    """Find a model by folder or Hub name. A cached model stays at its commit, and opens without the network."""
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"Expected a Hugging Face name or a folder, not {type(source).__name__}.")
    name, folder = os.fspath(source), Path(source).expanduser()
    if name and folder.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision={revision!r} is for Hub names, but {name} is a folder.")
        return ModelFiles(name, folder)
    if folder.is_file() and folder.suffix == ".npz":
        return ModelFiles(name, folder.parent, weights=folder.name)
    if name.endswith(".npz") and not folder.exists():
        raise CheckpointError(f"There is no file {name}.")
    if folder.is_file():
        raise CheckpointError(f"{name} is a file. Give the folder that holds the model: {folder.parent}")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"There is no folder {name}.")

    from jaxformers.hub.snapshots import open_snapshot  # huggingface-hub is slow to import, and folders need none.

    snapshot = open_snapshot(name, revision)
    return ModelFiles(name, snapshot.folder, snapshot=snapshot)


def _is_inside(file: str) -> bool:
    relative = PurePosixPath(file.replace("\\", "/"))
    return not (relative.is_absolute() or ".." in relative.parts or ":" in file)
