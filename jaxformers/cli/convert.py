"""The `convert` command."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from jaxformers.cli.file_options import note, records
from jaxformers.cli.model_options import DTYPE, check_files, threads_option
from jaxformers.errors import InputError

_FORMAT_OF = {".npz": "turbo-npz", ".stablehlo": "stablehlo"}
_CALIBRATION_TEXTS = 256


@click.command()
@click.argument("source")
@click.option("--output", "-o", required=True, help="The folder to write, or the file for stablehlo and turbo-npz.")
@click.option(
    "--format",
    type=click.Choice(["jaxformers", "pytorch", "stablehlo", "stablehlo-folder", "turbo-npz"]),
    help="What to write (default: jaxformers' own folder, unless the output ends in .stablehlo or .npz).",
)
@click.option("--config", metavar="MODEL", help="For a TorchScript file: the name, folder or config.json of its model.")
@click.option("--dtype", type=DTYPE, help="The weights' type (default: float32, or as saved).")
@click.option("--head", default="auto", show_default=True, help='A head\'s name, or "none" for the backbone alone.')
@click.option("--calibration", metavar="FILE", help="For int8 or int4: texts, as plain text, CSV, TSV or JSON Lines.")
@click.option("--column", multiple=True, metavar="NAME", help="The calibration file's column (default: text).")
@click.option("--encoding", metavar="NAME", help="The calibration file's encoding (default: UTF-8).")
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option("--subfolder", help="Where the model is in SOURCE, such as text_encoder.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
@threads_option
def convert(
    source: str,
    output: str,
    format: str | None,
    config: str | None,
    dtype: str | None,
    head: str,
    calibration: str | None,
    overwrite: bool,
    revision: str | None,
    subfolder: str | None,
    **reading: Any,
) -> None:
    """Convert a checkpoint to another format or type, and check the result.

    SOURCE is a Hugging Face name, a folder (safetensors, pytorch_model.bin, flax_model.msgpack or jaxformers'
    own), a TorchScript file, or a TurboTransformers .npz file.
    """
    if Path(output).suffix == ".mlir":
        raise InputError('A program of fixed shapes is written by jf.export(model, path, "mlir", shape=(1, 128)).')
    if calibration is not None and dtype not in ("int8", "int4"):
        raise InputError("--calibration is for quantizing. Add --dtype int8 or int4, or leave it out.")
    if calibration is None and any(reading.values()):
        raise InputError("--column and --encoding describe the calibration file. Add --calibration FILE.")
    texts = None if calibration is None else _calibration_texts(calibration, output, reading)

    from jaxformers.checkpoints.writing import conversion

    with _interrupted_by_termination():
        differences = conversion.convert(
            source,
            output,
            format or _FORMAT_OF.get(Path(output).suffix, "jaxformers"),
            dtype=dtype,
            head=None if head == "none" else head,
            calibration=texts,
            overwrite=overwrite,
            progress=note,
            revision=revision,
            subfolder=subfolder,
            described=config,
        )
    for found in differences:
        click.echo(f"{found.name}: largest error {found.max_error:.2e}, cosine {found.cosine:.6f}")
    note(f"Wrote {output}")


def _calibration_texts(file: str, output: str, reading: dict[str, Any]) -> list[str]:
    check_files(file, output)
    texts = [text for (text,) in records(file, skip_empty=True, **reading)]
    if not texts:
        raise InputError(f"{file} holds no text to calibrate on.")
    count = min(len(texts), _CALIBRATION_TEXTS)
    note(f"Calibrating on {count} of the {len(texts)} texts in {file}")
    return [texts[index * len(texts) // count] for index in range(count)]


@contextlib.contextmanager
def _interrupted_by_termination() -> Iterator[None]:
    """Treat a plain `kill` as Ctrl-C, so that a draft of several gigabytes is removed."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
