"""Calibrating a checkpoint once, and loading the int8 model from the cache after that."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import jax
import tokenizers

from jaxformers.checkpoints.reading.loading import load, open_checkpoint
from jaxformers.checkpoints.writing.saved import write_saved
from jaxformers.cli import fingerprints
from jaxformers.cli.cache import Cache, check, remove
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import ModelFiles, open_source
from jaxformers.records.atomic import atomic_folder
from jaxformers.runners.runner import Runner
from jaxformers.text.loading import has_tokenizer, tokenizer_from

R = TypeVar("R", bound=Runner)


@dataclasses.dataclass(frozen=True)
class _WatchedFiles(ModelFiles):
    """Notes the files that are opened, so that others in the folder, such as outputs, do not count as a change."""

    opened: dict[str, object] = dataclasses.field(default_factory=dict)

    def path(self, file: str) -> Path:
        path = super().path(file)
        self.opened.setdefault(file, fingerprints.file(path))
        return path


def int8_runner(
    kind: type[R], source: str, cache: Cache, revision: str | None = None, max_length: int | None = None, **options: Any
) -> R:
    """What `kind(source, dtype="int8", ...)` gives. `options` are those that the stored model keeps."""
    files = _WatchedFiles(**vars(open_source(source, revision)))
    if not _needs_calibration(files):
        return kind(source, dtype="int8", revision=revision, max_length=max_length, **options)
    tokenizer = tokenizer_from(files)
    software = (fingerprints.package(), jax.__version__, tokenizers.__version__)
    hardware = (fingerprints.processor(), jax.devices()[0].device_kind)
    # With the runner in the name, a checkpoint that does not fit the command misses, and is refused by its own name.
    entry = cache.entry("int8", kind.__name__, options, sorted(files.opened.items()), software, hardware)

    if check(entry):
        with contextlib.suppress(OSError, CheckpointError):  # A file was damaged, or has just been removed.
            return kind(load(entry), tokenizer=tokenizer, max_length=max_length)
    remove(entry)
    runner = kind(source, tokenizer=tokenizer, dtype="int8", revision=revision, max_length=max_length, **options)
    if sum(leaf.nbytes for leaf in jax.tree.leaves(runner.model)) <= cache.limit:
        # InputError means that another process has added this entry first.
        with contextlib.suppress(OSError, InputError), atomic_folder(entry, overwrite=False) as draft:
            write_saved(runner.model, draft, None)
            check(draft)
        cache.trim()
    return runner


def _needs_calibration(files: ModelFiles) -> bool:
    """Opens every file that loading the model would."""
    checkpoint = open_checkpoint(files)
    if checkpoint.read_recipe:
        checkpoint.read_recipe()
    return checkpoint.saved_dtype != "int8" and has_tokenizer(files)
