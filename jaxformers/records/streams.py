"""Opening a user's text: a file, a gzipped file or standard input."""

import codecs
import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxformers.errors import InputError
from jaxformers.hub.sources import Source

MAX_RECORD_CHARACTERS = 1 << 25


def display_name(path: Source) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def content_suffix(path: Source) -> str:
    """The extension that says what a file holds: ".csv" for "Reviews.CSV.gz"."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_text(path: Source, encoding: str | None = None) -> Iterator[TextIO]:
    """The text with its line ends untouched. Failures to decode it become errors that name it."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the name of a file, not {type(path).__name__}.")
    name, codec = display_name(path), _codec(encoding)
    with _open_bytes(path) as binary:
        stream = io.TextIOWrapper(binary, encoding=codec, newline="")
        try:
            yield stream
        except UnicodeError as error:
            raise InputError(
                f"{name} is not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). "
                "Name its encoding with --encoding, such as cp1252 or utf-16."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name} is not a whole gzip file: {error}.") from None
        finally:
            if not binary.closed:
                stream.detach()  # Or the wrapper would close standard input.


def numbered_lines(stream: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Each line with its line end, counted from 1. One past the limit is refused before it is read whole."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS and len(line.rstrip("\r\n")) > MAX_RECORD_CHARACTERS:
            raise too_long(name, number)
        if number == 1 and "\0" in line:
            raise InputError(
                f"{name} has NUL characters in its first line. If it is text, name its encoding with "
                "--encoding, such as utf-16-le."
            )
        yield number, line


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it into shorter texts."
    )


def _codec(encoding: str | None) -> str:
    try:
        "".encode(encoding or "utf-8")
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16.") from None
    return "utf-8-sig" if codec == "utf-8" else codec


def _open_bytes(path: Source) -> contextlib.AbstractContextManager[Any]:
    if path == "-":
        return contextlib.nullcontext(sys.stdin.buffer)
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if not file.exists():
        raise InputError(f"There is no file {path}.")
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")
