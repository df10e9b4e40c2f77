"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from jaxformers.errors import CheckpointError

if TYPE_CHECKING:
    from jaxformers.hub.snapshots import Snapshot

Source = str | os.PathLike[str]

MANIFEST = "jaxformers.json"
TRACED_SUFFIXES = (".pt", ".pth", ".ts", ".torchscript")

_LFS_POINTER = b"version https://git-lfs"
_ROOT = PurePosixPath()


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. Those on the Hub are downloaded when first asked for."""

    name: str
    folder: Path
    weights: str | None = None
    """Set when the source is a single `.npz` or TorchScript file in `folder`."""
    snapshot: "Snapshot | None" = None
    """Set when the source is on the Hub."""
    subfolder: PurePosixPath = _ROOT
    """Where `folder` lies in the source. `name` ends with it too."""
    revision: str | None = None
    """As it was asked for."""

    @property
    def is_traced(self) -> bool:
        return self.weights is not None and self.weights.lower().endswith(TRACED_SUFFIXES)

    def at(self, subfolder: PurePosixPath = _ROOT) -> "ModelFiles":
        """The files in another subfolder of the same source, which need not exist, or else in its root."""
        name, root = self.name, self.folder
        if self.subfolder.parts:
            name, root = name.removesuffix(f"/{self.subfolder}"), root.parents[len(self.subfolder.parts) - 1]
        if subfolder.parts:
            name = f"{name.rstrip('/')}/{subfolder}"
        return replace(self, name=name, folder=root / subfolder, subfolder=subfolder)

    def names(self, folder: str = "", *, ask: bool = True) -> list[str]:
        """The files directly in a folder. Where the Hub gives no listing, only the cached ones are known.

        Without `ask` there is no request: the listing is the one that was kept when a file was first looked for.
        """
        here = [path.name for path in (self.folder / folder).glob("*") if path.is_file()]
        listed = self.snapshot.names(self.folder / folder, ask=ask) if self.snapshot else []
        return sorted({*here, *listed})

    def __contains__(self, file: str) -> bool:
        """Whether the file can be read. Raises for one that the model may have, but that cannot be fetched."""
        # Path.is_file raises for a name that is too long, which a damaged index can hold.
        if os.path.isfile(self.folder / file):  # noqa: PTH113
            return True
        return self.snapshot is not None and _is_inside(file) and self.snapshot.offers(self.folder / file)

    def can_get(self, file: str) -> bool:
        """`in`, for a file that changes no result. One that cannot be fetched counts as absent."""
        if self.snapshot is None or (self.folder / file).is_file():
            return file in self
        return self.snapshot.can_offer(self.folder / file)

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


def is_saved(files: ModelFiles, prefix: str = "") -> bool:
    """Whether `jf.save` wrote these files. It writes no config.json, so beside one the Hub need not be in reach."""
    manifest = prefix + MANIFEST
    return files.can_get(manifest) if (files.folder / prefix / "config.json").is_file() else manifest in files


def open_source(source: Source, revision: str | None = None, subfolder: Source | None = None) -> ModelFiles:
    """Find a model by folder or Hub name. A cached model stays at its commit, and opens without the network."""
    inner = _checked_subfolder(subfolder)
    root = _open_root(source, revision, inner)
    if inner == _ROOT:
        return root
    if root.weights:
        raise CheckpointError(f"subfolder={str(inner)!r} is for folders and Hub names, but {root.name} is a file.")
    files = root.at(inner)
    exists = root.snapshot.has_folder(files.folder) if root.snapshot else os.path.isdir(files.folder)  # noqa: PTH112
    if not exists:
        raise CheckpointError(f"{root.name} has no subfolder {str(inner)!r}.")
    return files


def _checked_subfolder(subfolder: Source | None) -> PurePosixPath:
    if subfolder is None:
        return _ROOT
    if not isinstance(subfolder, str | os.PathLike):
        raise CheckpointError(f"subfolder should be the name of a folder, not {type(subfolder).__name__}.")
    name = os.fspath(subfolder)
    if not _is_inside(name):
        raise CheckpointError(f"subfolder={name!r} is outside the model's folder. Give a path within it.")
    return PurePosixPath(name.replace("\\", "/"))


def _open_root(source: Source, revision: str | None, subfolder: PurePosixPath) -> ModelFiles:
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"Expected a Hugging Face name or a folder, not {type(source).__name__}.")
    name, folder = os.fspath(source), Path(source).expanduser()
    if name and folder.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision={revision!r} is for Hub names, but {name} is a folder.")
        return ModelFiles(name, folder)
    names_weights = folder.suffix.lower() in (".npz", *TRACED_SUFFIXES)
    if folder.is_file() and names_weights:
        return ModelFiles(name, folder.parent, weights=folder.name)
    # A model on the Hub may be called owner/name.pt.
    if names_weights and (name.count("/") != 1 or folder.suffix == ".npz" or folder.parent.is_dir()):
        raise CheckpointError(f"There is no file {name}.")
    if folder.is_file():
        raise CheckpointError(f"{name} is a file. Give the folder that holds the model: {folder.parent}")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"There is no folder {name}.")

    from jaxformers.hub.snapshots import open_snapshot  # huggingface-hub is slow to import, and folders need none.

    snapshot = open_snapshot(name, revision, subfolder)
    return ModelFiles(name, snapshot.folder, snapshot=snapshot, revision=revision)


def _is_inside(file: str) -> bool:
    relative = PurePosixPath(file.replace("\\", "/"))
    return not (relative.is_absolute() or ".." in relative.parts or ":" in file)
