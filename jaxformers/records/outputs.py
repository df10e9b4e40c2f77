"""The one writer of results: JSON Lines, CSV or a NumPy array, streamed and atomic."""

import codecs
import contextlib
import csv
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import DTypeLike

from jaxformers.errors import InputError
from jaxformers.hub.sources import Source
from jaxformers.records.atomic import atomic_file

_FORMULA_STARTS = ("=", "+", "-", "@")


class Writer(Protocol):
    def write(self, record: dict[str, Any]) -> None: ...


@contextlib.contextmanager
def open_writer(path: Source | None, *, array: str | None = None, width: int = 0) -> Iterator[Writer]:
    """Write records in the format that `path` names, or as JSON Lines on standard output.

    A `.npy` file keeps only each record's vector under the key `array`. With no records, its shape is
    `(0, width)`.
    """
    if path is None or path == "-":
        sys.stdout.flush()
        yield _JsonLines(sys.stdout.buffer, flush=True)
        return
    suffix = check_output_name(path, array=array)
    with atomic_file(path) as stream:
        if suffix == ".npy" and array is not None:
            rows = NpyStream(stream, np.float32, (width,))
            yield _Vectors(rows, array)
            rows.finish()
        else:
            yield _Csv(stream) if suffix == ".csv" else _JsonLines(stream, flush=False)


def check_output_name(path: Source, *, array: str | None = None) -> str:
    """The extension that decides the format."""
    suffixes = [".npy"] * (array is not None) + [".jsonl", ".csv"]
    file = Path(path)
    if file.suffix.lower() in suffixes:
        return file.suffix.lower()
    if file.is_char_device() or file.is_fifo():
        return ".jsonl"
    raise InputError(f"Cannot write these results to {path}. End its name in {' or '.join(suffixes)}.")


class NpyStream:
    """A `.npy` file whose number of rows is known only at the end."""

    def __init__(self, stream: BinaryIO, dtype: DTypeLike, row_shape: tuple[int, ...]) -> None:
        if not stream.seekable():
            raise InputError("A .npy file cannot be written to a pipe. Give the name of a regular file.")
        self._stream, self._dtype, self._row_shape, self._count = stream, np.dtype(dtype), row_shape, 0

    def append(self, rows: np.ndarray) -> None:
        if not self._stream.tell():
            self._row_shape = rows.shape[1:]
            self._write_header()
        if rows.shape[1:] != self._row_shape:
            raise InputError(f"A row of shape {rows.shape[1:]} cannot follow rows of shape {self._row_shape}.")
        self._stream.write(rows.astype(self._dtype, copy=False).tobytes())
        self._count += len(rows)

    def finish(self) -> None:
        self._stream.seek(0)
        self._write_header()

    def _write_header(self) -> None:
        # NumPy pads a header so that its length stays the same however far the first axis grows.
        fields = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._count, *self._row_shape)}
        np.lib.format.write_array_header_1_0(self._stream, fields)


class _Vectors:
    def __init__(self, rows: NpyStream, key: str) -> None:
        self._rows, self._key = rows, key

    def write(self, record: dict[str, Any]) -> None:
        self._rows.append(np.asarray(record[self._key])[None])


class _JsonLines:
    def __init__(self, stream: BinaryIO, *, flush: bool) -> None:
        self._stream, self._flush = stream, flush

    def write(self, record: dict[str, Any]) -> None:
        self._stream.write(_as_json(record).encode() + b"\n")
        if self._flush:
            self._stream.flush()


class _Csv:
    def __init__(self, stream: BinaryIO) -> None:
        self._text = codecs.getwriter("utf-8")(stream)
        self._rows: csv.DictWriter[str] | None = None

    def write(self, record: dict[str, Any]) -> None:
        cells: dict[str, Any] = {}
        for key, value in record.items():
            if isinstance(value, np.ndarray) and value.ndim == 1:
                cells |= {f"{key}_{index}": number for index, number in enumerate(value)}
            else:
                cells[key] = _as_cell(value)
        if self._rows is None:
            self._rows = csv.DictWriter(self._text, list(cells))
            self._rows.writerow({key: _as_cell(key) for key in cells})
        self._rows.writerow(cells)


def _as_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run such a text. The apostrophe is its mark for "this is text".
        runs = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
        return "'" + value if runs else value
    return _as_json(value) if isinstance(value, dict | list | tuple | np.ndarray) else value


def _as_json(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda array: array.tolist())
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=False)
    # Some readers of lines break at these three, which JSON leaves bare.
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
