"""Calibrating a checkpoint once, and taking its quantized matrices from the user's cache after that."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jaxformers.cache import fingerprints
from jaxformers.cache.folder import check, remove, user_cache
from jaxformers.checkpoints.quantized_files import read_weights, write_weights
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import ModelFiles
from jaxformers.models.heads import LanguageHead
from jaxformers.models.model import Model
from jaxformers.models.placement import placer
from jaxformers.models.weights import with_weights
from jaxformers.quantization.calibration import calibration_samples
from jaxformers.quantization.quantize import quantize_on, quantized_weights, warn_if_slow
from jaxformers.records.atomic import atomic_folder
from jaxformers.text.tokenizer import Tokenizer

_FILE = "matrices.safetensors"


@dataclasses.dataclass(frozen=True)
class WatchedFiles(ModelFiles):
    """Notes the files that are opened, so that others in the folder, such as outputs, do not count as a change."""

    opened: dict[Path, object] = dataclasses.field(default_factory=dict)

    def path(self, file: str) -> Path:
        path = super().path(file)
        self.opened.setdefault(path, fingerprints.file(path))
        return path


def calibrated(model: Model, dtype: str, tokenizer: Tokenizer | None, read_from: Mapping[Path, object]) -> Model:
    """What `quantize` gives by default. `read_from` is the `opened` of the files that alone decide the weights."""
    samples, cache = calibration_samples(None, tokenizer, model), user_cache()
    if cache is None or not read_from or (model.mesh and model.mesh.is_multi_process) or not _unchanged(read_from):
        return quantize_on(model, samples, dtype)
    content = sorted(map(cache.digest, read_from))
    recipe = (fingerprints.package(), samples.rows and (samples.rows.lengths.tolist(), samples.rows.ids.tolist()))
    parts = (model.config.to_dict(), isinstance(model.head, LanguageHead), list(quantized_weights(model)))
    entry = cache.entry(dtype, content, recipe, parts)
    if check(entry):
        with contextlib.suppress(OSError, CheckpointError):  # A file was damaged, or has just been removed.
            return _from_entry(model, entry)
    remove(entry)

    model = quantize_on(model, samples, dtype)
    matrices = {path: weight.get_value() for path, weight in quantized_weights(model).items()}
    if _unchanged(read_from) and sum(matrix.nbytes for matrix in matrices.values()) <= cache.limit:
        # InputError means that another process has added this entry first.
        with contextlib.suppress(OSError, InputError), atomic_folder(entry, overwrite=False) as draft:
            write_weights(draft / _FILE, matrices)
            check(draft)
    cache.trim()
    return model


def _unchanged(read_from: Mapping[Path, object]) -> bool:
    with contextlib.suppress(OSError):
        return all(fingerprints.file(path) == found for path, found in read_from.items())
    return False


def _from_entry(model: Model, entry: Path) -> Model:
    tensors, place = read_weights(ModelFiles(str(entry), entry), _FILE, maps=True), placer(model)
    warn_if_slow()
    return with_weights(model, {path: place(path, tensor.read()) for path, tensor in tensors.items()})
