"""One commit of a model on the Hub, and the part of it that huggingface-hub's cache holds.

Other libraries share that cache. So a cached branch is never moved, and nothing is added that they read but the
model's own files.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import huggingface_hub as hub

from jaxformers.errors import CheckpointError
from jaxformers.hub import client

# Small files, one of which any model has. Fetching one makes huggingface-hub note the revision's commit.
_FIRST_FILES = (
    "config.json",
    "jaxformers.json",
    "model_index.json",
    "tokenizer_config.json",
    "modules.json",
    "adapter_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    ".gitattributes",
)
_SMALL = (".json", ".jinja", ".txt")
_INDEX = ".index.json"


class Snapshot:
    """Its methods take paths under `folder`. It asks the Hub only what the cache cannot tell."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self._commit = name, folder, folder.name
        # Not huggingface-hub's own marks, since a mirror may lack a file that the Hub has.
        self._absent = folder.parents[1] / ".jaxformers-absent" / self._commit
        self._listing_note = self._absent.with_suffix(".json")

    def has(self, path: Path) -> bool:
        """Whether the model has a file. Raises if that cannot be told, or if the file cannot be fetched."""
        file = self._file(path)
        if os.path.isfile(path):  # noqa: PTH113
            return True
        if self._is_known_absent(file):
            return False
        if self._failure:
            raise client.fetch_error(self.name, f"{file} of {self.name}", self._failure)
        try:
            exists = file in self._listing if self._listing else client.serves(self.name, file, self._commit)
        except Exception as error:
            raise client.fetch_error(self.name, f"{file} of {self.name}", error) from None
        if not exists:
            with contextlib.suppress(OSError, ValueError):  # A read-only cache only means asking again.
                self._absent.mkdir(parents=True, exist_ok=True)
                self._mark(file).touch()
        return exists

    def offers(self, path: Path) -> bool:
        """`has`, for a file that a model may be without. It would change the results, so a guess will not do."""
        file, formats = self._file(path), _weight_files()
        cached = [name for name in formats if (path.parent / name).is_file()] if path.name in formats else []
        if cached and formats.index(cached[0]) < formats.index(path.name):
            return False  # The same weights, in a format that would not be chosen.
        if self._is_known_absent(file):
            return False
        if self._failure and cached:
            return False  # The same weights, in a format that would be preferred.
        if self._failure and path.name in formats:
            raise client.fetch_error(self.name, f"The weights file of {self.name}", self._failure)
        if self._failure:
            raise CheckpointError(
                f"Only a part of {self.name} is cached, and the Hugging Face Hub cannot be asked for {file} "
                f"({client.reason(self._failure)}), which could change its results. Load it once with the Hub in "
                f"reach. To use the cached files as they are, give their folder: {self.folder}"
            )
        exists = self.has(path)
        if exists and file.endswith(_SMALL) and path.name not in formats:
            self.download(path)  # So that the next load need not ask.
        return exists

    def can_offer(self, path: Path) -> bool:
        """`offers`, for a file that changes no result, and so is done without if the Hub is out of reach."""
        return not self._is_known_absent(self._file(path)) and not self._failure and self.offers(path)

    def has_folder(self, path: Path) -> bool:
        """Without a listing, a folder is known by the files that a model would have in it."""
        if os.path.isdir(path) or any(self.has(path / name) for name in _FIRST_FILES):  # noqa: PTH112
            return True
        return any(file.startswith(self._file(path) + "/") for file in self._listing or ())

    def names(self, folder: Path, *, ask: bool) -> list[str]:
        """The files that the Hub's listing has directly in a folder. Without `ask`, only a kept listing counts."""
        listing = self._listing if ask else self._kept_listing()
        paths = [self.folder / file for file in listing or ()]
        return [path.name for path in paths if path.parent == folder]

    def download(self, path: Path) -> None:
        file = self._file(path)
        try:
            client.download(self.name, file, self._commit)
        except Exception as error:
            raise client.fetch_error(self.name, f"{file} of {self.name}", error) from None
        if path.name == "modules.json":
            self._download_stages(path)

    def _download_stages(self, modules: Path) -> None:
        """A cached modules.json without the stages that it lists would stop the model from loading offline."""
        self.offers(modules.with_name("config_sentence_transformers.json"))
        for name in _later_stages(modules):
            folder = modules.parent / name
            self.offers(folder / "config.json")
            for weights in _weight_files():
                if self.offers(folder / weights):
                    self.download(folder / weights)
                    break

    def _file(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _mark(self, file: str) -> Path:
        return self._absent / quote(file, safe="", errors="replace")

    def _is_known_absent(self, file: str) -> bool:
        if listing := self._kept_listing():
            return file not in listing
        if os.path.isfile(self._mark(file)):  # noqa: PTH113
            return True
        with contextlib.suppress(ValueError):  # For a name that no file can have.
            found = hub.try_to_load_from_cache(self.name, file, revision=self._commit)
            return not isinstance(found, str | None)  # Its third answer is that the Hub said there is none.
        return True

    @functools.cached_property
    def _cached_listing(self) -> frozenset[str] | None:
        return client.cached_listing(self.name, self._commit)

    @functools.cached_property
    def _listing(self) -> frozenset[str] | None:
        if kept := self._kept_listing():
            return kept
        listing = client.listing(self.name, self._commit)
        if listing:
            with contextlib.suppress(OSError):
                self._listing_note.parent.mkdir(exist_ok=True)
                self._listing_note.write_text(json.dumps(sorted(listing)), encoding="utf-8")
        return listing

    def _kept_listing(self) -> frozenset[str] | None:
        with contextlib.suppress(OSError, ValueError):  # There is no note, or another process is writing it.
            return self._cached_listing or frozenset(json.loads(self._listing_note.read_bytes()))
        return None

    @functools.cached_property
    def _failure(self) -> Exception | None:
        """Why the Hub does not serve this commit. Only when it does can a 404 mean that a file is absent."""
        paths = [*(self.folder / name for name in _FIRST_FILES), *sorted(self.folder.rglob("*"))]
        file = self._file(next(filter(Path.is_file, paths), paths[0]))
        try:
            commit = client.commit_of(self.name, file, self._commit)
        except Exception as error:
            return error
        return None if commit == self._commit else CheckpointError(f"it does not serve commit {self._commit}")


def open_snapshot(name: str, revision: str | None, subfolder: PurePosixPath) -> Snapshot:
    try:
        folder = client.cached_folder(name, revision) or _first_download(name, revision, subfolder)
    except Exception as error:
        raise client.open_error(name, revision, error) from None
    if folder is None:
        raise client.not_served(name, f"HTTP 404 for {subfolder / 'config.json'}")
    return Snapshot(name, folder)


def _first_download(name: str, revision: str | None, subfolder: PurePosixPath) -> Path | None:
    """The root is tried too, which tells a missing subfolder from a missing model."""
    for folder in dict.fromkeys([subfolder, PurePosixPath()]):
        for file in (folder / first for first in _FIRST_FILES):
            if client.serves(name, str(file), revision):
                return client.download(name, str(file), revision).parents[len(folder.parts)]
    return None


def _later_stages(modules: Path) -> list[str]:
    """The folders of the small stages that follow the transformer."""
    try:
        return [stage["path"] for stage in json.loads(modules.read_bytes())[1:] if re.fullmatch(r"\w+", stage["path"])]
    except (ValueError, LookupError, TypeError, RecursionError):  # Whoever reads the file says what is wrong.
        return []


@functools.cache
def _weight_files() -> tuple[str, ...]:
    """In the order that loading prefers them. A pickle needs PyTorch."""
    older = ["pytorch_model.bin", "flax_model.msgpack", "bert.npz"]
    if importlib.util.find_spec("torch") is None:
        older.append(older.pop(0))
    return tuple(name + end for name in ["model.safetensors", *older] for end in ("", _INDEX))
