"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from jaxformers.errors import CheckpointError

Source = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    """The files of one model. Those on the Hub are downloaded when first asked for."""

    name: str
    folder: Path
    on_hub: frozenset[str] = frozenset()
    weights: str | None = None
    """Set when the source is a single `.npz` file in `folder`."""

    def __contains__(self, file: str) -> bool:
        # Path.is_file raises for a name that is too long, which a damaged index can hold.
        return file in self.on_hub or os.path.isfile(self.folder / file)  # noqa: PTH113

    def require(self, file: str) -> None:
        relative = PurePosixPath(file.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in file:
            raise CheckpointError(f"{self.name} names the file {file!r}, which is outside its folder.")
        if file not in self:
            raise CheckpointError(f"{self.name} has no file {file}.")

    def path(self, file: str) -> Path:
        self.require(file)
        path = self.folder / file
        if not path.is_file():
            _download(self.name, file, commit=self.folder.name)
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
    """Find a model by folder or Hub name. A cached model is opened without the network."""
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
    return _open_hub(name, revision)


def _open_hub(name: str, revision: str | None) -> ModelFiles:
    import huggingface_hub as hub  # Slow to import, and folders do not need it.
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError

    def cached_listing() -> frozenset[str]:
        try:
            return frozenset(file.path for file in hub.get_cached_repo_tree(name, revision=revision))
        except CachedRepoTreeNotFoundError:
            return frozenset()

    try:
        # Downloading no file still records the repository's listing, which tells a file that the
        # model lacks from one that is not cached yet.
        folder = hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=["config.json"],
            local_files_only=bool(cached_listing()) and _is_cached(name, revision),
            tqdm_class=_silent_bar(),
        )
        return ModelFiles(name, Path(folder), cached_listing())
    except (OSError, ValueError, HfHubHTTPError) as error:
        raise _hub_error(name, error) from None


def _is_cached(name: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)


def _silent_bar() -> type:
    from tqdm import tqdm

    class SilentBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return SilentBar


def _download(name: str, file: str, commit: str) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        hf_hub_download(name, file, revision=commit)
    except (OSError, HfHubHTTPError) as error:
        raise _hub_error(name, error) from None


def _hub_error(name: str, error: BaseException) -> CheckpointError:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.RevisionNotFoundError):
        return CheckpointError(f"{name} has no such revision on the Hugging Face Hub.")
    if isinstance(cause, ValueError):
        return CheckpointError(f"{name!r} is neither a folder nor a Hugging Face name.")
    if isinstance(cause, errors.HfHubHTTPError) and (status := cause.response.status_code) in (401, 403, 404):
        return CheckpointError(
            f"{name} is not a folder, and the Hugging Face Hub does not serve it (HTTP {status}). "
            "Check the name, or log in with `hf auth login` if the model is private."
        )
    reason = str(cause or error).strip().split("\n")[0]
    return CheckpointError(
        f"{name} is not cached and could not be fetched from the Hugging Face Hub ({reason}). "
        "Check the connection, or give a folder."
    )
