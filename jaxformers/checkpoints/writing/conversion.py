"""From one format and type to another, checked before it takes its name. One model is in memory at a time."""

import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxformers.checkpoints.adapters import merged
from jaxformers.checkpoints.agreement import (
    OUTPUTS,
    TOLERANCES,
    Difference,
    Row,
    Tally,
    is_within,
    padded,
    trial_rows,
    unpadded,
)
from jaxformers.checkpoints.reading.assembly import assemble
from jaxformers.checkpoints.reading.loading import check_conversion, load, open_checkpoint, tokenizer_files_for
from jaxformers.checkpoints.writing.export import (
    FILE_WRITERS,
    FOLDER_WRITERS,
    check_exportable,
    check_head,
    prepare_file,
)
from jaxformers.checkpoints.writing.saved import write_saved
from jaxformers.checkpoints.writing.stablehlo import input_names, run_exported
from jaxformers.errors import CheckpointError, InputError
from jaxformers.hub.sources import ModelFiles
from jaxformers.layers.lora import has_lora
from jaxformers.models.model import Model
from jaxformers.models.weights import QUANTIZED, check_dtype, in_storage_dtype, named_weights
from jaxformers.quantization.quantize import quantize
from jaxformers.records.atomic import atomic_file, atomic_folder, check_file_target, check_folder_target
from jaxformers.text.loading import has_tokenizer, tokenizer_from

_FOLDER_WRITERS = {"jaxformers": write_saved, **FOLDER_WRITERS}


def convert(
    source: str,
    output: str,
    format: str,
    *,
    dtype: str | None,
    head: str | None,
    calibration: Sequence[str] | None,
    overwrite: bool,
    progress: Callable[[str], None],
    revision: str | None = None,
    subfolder: str | None = None,
    described: str | None = None,
) -> tuple[Difference, ...]:
    """Write `source` to `output`, and say how far the outputs of what was written are from its own.

    `described` is where the config of a TorchScript file is.
    """
    target = (check_file_target if format in FILE_WRITERS else check_folder_target)(output, overwrite=overwrite)
    if Path(source).expanduser().exists() and Path(source).expanduser().resolve().is_relative_to(target.resolve()):
        raise InputError(f"{output} is also the source. Choose another --output.")
    check_exportable(format, None, dtype)

    progress(f"[1/4] Reading {source}")
    files = tokenizer_files_for(source, described, revision, subfolder)
    tokenizer = tokenizer_from(files) if has_tokenizer(files) else None
    model = load(source, head=head, config=described, revision=revision, subfolder=subfolder)
    model = merged(model) if has_lora(model) else model
    check_conversion(model.dtype, dtype)
    config, dtype = model.config, dtype or model.dtype
    check_exportable(format, config.model_type, dtype)
    check_head(format, model)
    coarser = max(dtype, model.dtype, key=TOLERANCES.__getitem__)
    check_dtype(config, dtype)
    rows, names = trial_rows(model, tokenizer), input_names(model)
    trials = [rows]
    if model.vision is not None and not format.startswith("stablehlo"):
        trials.append(trial_rows(model.vision, None))
    expected = _results(_outputs_of(model), trials)

    progress(f"[2/4] Converting to {dtype}")
    if dtype not in QUANTIZED:
        _cast_in_place(model, dtype)
    elif model.dtype == dtype and calibration is not None:
        raise InputError(f"{source} is {dtype} already. To calibrate anew, start from its float weights.")
    elif model.dtype != dtype:
        if tokenizer is None and config.vocab_size:
            raise InputError(f"{source} has no tokenizer to calibrate {dtype} with. Put its files in that folder.")
        model = quantize(model, calibration, tokenizer=tokenizer, dtype=dtype)

    def check(draft: Path) -> tuple[Difference, ...]:
        progress("[4/4] Checking the result against its source")
        gc.collect()
        if format.startswith("stablehlo"):
            return _verified(_results(lambda batch: run_exported(draft, names, batch), trials), expected, coarser)
        files = ModelFiles(output, draft) if draft.is_dir() else ModelFiles(output, draft.parent, weights=draft.name)
        written = assemble(open_checkpoint(files), "auto", dtype, None, None)
        return _verified(_results(_outputs_of(written), trials), expected, coarser)

    progress(f"[3/4] Writing {output}")
    if format in FILE_WRITERS:
        with atomic_file(prepare_file(output, overwrite)) as stream:
            FILE_WRITERS[format](model, stream)
            stream.flush()
            del model
            return check(Path(stream.name))
    with atomic_folder(output, overwrite=overwrite) as draft:
        _FOLDER_WRITERS[format](model, draft, tokenizer)
        del model
        return check(draft)


def _cast_in_place(model: Model, dtype: str) -> None:
    for path, weight in named_weights(model).items():
        weight.set_value(jax.block_until_ready(in_storage_dtype(path, weight.get_value(), dtype)))


def _outputs_of(model: Model) -> Callable[[Any], Mapping[str, Any]]:
    return lambda batch: vars(model(**batch))


def _results(run: Callable[[Any], Mapping[str, Any]], trials: Sequence[Sequence[Row]]) -> list[Row]:
    """Each trial is one batch: of the model's own inputs, and then of its image tower's."""
    found = []
    for prefix, rows in zip(("", "vision "), trials, strict=False):
        outputs = run(padded(rows))
        found += unpadded({prefix + name: outputs.get(name) for name in ("last_hidden_state", *OUTPUTS)}, rows)
    return found


def _verified(actual: list[Row], expected: list[Row], dtype: str) -> tuple[Difference, ...]:
    tally = Tally()
    for pair in zip(actual, expected, strict=True):
        tally.add(*pair)
    for found in (differences := tally.differences()):
        if not is_within(found, dtype, TOLERANCES[dtype]):
            mend = "Use a wider --dtype, or check" if dtype != "float32" else "Check"
            raise CheckpointError(
                f"In {dtype}, {found.name} differs from the source's by up to {found.max_error:.3g} (a relative error "
                f"of {found.relative_error:.3g}), which is past the tolerance of {TOLERANCES[dtype]}, so nothing was "
                f"written. {mend} the source's weights."
            )
    return differences
