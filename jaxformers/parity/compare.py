"""`jf.check_parity`."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxformers.checkpoints.agreement import (
    OUTPUTS,
    TOLERANCES,
    Difference,
    Row,
    Tally,
    length_of,
    padded,
    trial_rows,
    unpadded,
)
from jaxformers.checkpoints.reading.loading import load, with_dtype
from jaxformers.errors import InputError, check_number
from jaxformers.hub.sources import ModelFiles, Source, open_source
from jaxformers.models.model import Model, encoder_of, image_tower, with_vision
from jaxformers.models.weights import QUANTIZED
from jaxformers.parity.reference import Reference, by_layer, check_reference
from jaxformers.parity.report import ParityReport
from jaxformers.text.loading import has_tokenizer, tokenizer_from
from jaxformers.text.tokenizer import Tokenizer

_BATCH = 4


def check_parity(
    source: Source | Model,
    texts: Iterable[str] | None = None,
    *,
    reference: Source | None = None,
    dtype: str | None = None,
    tokenizer: Tokenizer | None = None,
    tolerance: float | None = None,
) -> ParityReport:
    """Run a checkpoint here and in PyTorch, and compare every layer and output. Needs the PyTorch extra.

    Args:
        source: A Hugging Face name, a folder, or a loaded model.
        texts: By default a few built-in ones, or random ids without a tokenizer. Images and sounds are made up.
        reference: The name or folder that PyTorch reads, in float32. The default is `source`.
        tolerance: On the largest error for float32 (1e-3), and on the relative error for other types.

    >>> report = jf.check_parity("sentence-transformers/all-MiniLM-L6-v2")
    >>> assert report.passed, report
    """
    if tolerance is not None:
        check_number("tolerance", tolerance, above=0)
    folders = [open_source(one) for one in (source, reference) if one is not None and not isinstance(one, Model)]
    if not folders or isinstance(reference, Model) or (isinstance(source, Model) and reference is None):
        raise InputError("PyTorch needs files to read. Give the checkpoint's name or folder as reference=.")
    check_reference(folders[-1])
    tokenizer = tokenizer or next((tokenizer_from(files) for files in folders if has_tokenizer(files)), None)
    model = source if isinstance(source, Model) else load(source, dtype=None if dtype in QUANTIZED else dtype)
    model = with_dtype(model, dtype, lambda: tokenizer)

    differences = _differences(with_vision(model, None), folders[-1], trial_rows(model, tokenizer, texts))
    if model.vision is not None:
        tower = image_tower(model)
        found = _differences(tower, folders[-1], trial_rows(tower, None))
        differences += tuple(dataclasses.replace(one, name=f"vision {one.name}") for one in found)
    return ParityReport(model.dtype, tolerance or TOLERANCES[model.dtype], differences)


def _differences(model: Model, reference: ModelFiles, rows: list[Row]) -> tuple[Difference, ...]:
    rows.sort(key=length_of)
    theirs, tally = Reference(reference, model), Tally()
    for start in range(0, len(rows), _BATCH):
        group = rows[start : start + _BATCH]
        # Few lengths, so few programs to compile.
        length = min(1 << (length_of(group[-1]) - 1).bit_length(), model.config.max_length)
        batch: dict[str, Any] = padded(group, length)
        output = model(**batch, output_hidden_states=True)
        ours = by_layer(output.hidden_states or ()) | {name: getattr(output, name) for name in OUTPUTS}
        if model.decoder is not None:
            source = {name: value for name, value in batch.items() if not name.startswith("decoder_")}
            encoded = encoder_of(model)(**source, output_hidden_states=True)
            ours = by_layer(encoded.hidden_states or (), "encoder ") | ours
        for row, actual in zip(group, unpadded(ours, group), strict=True):
            tally.add(actual, theirs(row))
    return tally.differences()
