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

Line = tuple[int, str]  # Its number from 1, and its text with the line end.

_NAME_THE_ENCODING = "Name its encoding with --encoding, such as cp1252 or utf-16."


def display_name(path: Source) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def content_suffix(path: Source) -> str:
    """The extension that says what a file holds: ".csv" for "Reviews.CSV.gz"."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


class TextReader:
    """Text with its line ends untouched. A byte that could not be decoded is refused with its line."""

    def __init__(self, stream: TextIO, name: str, encoding: str) -> None:
        self._stream, self._name, self._encoding, self._line = stream, name, encoding, 1

    def read(self, size: int) -> str:
        block = self._stream.read(size)
        self._check_bytes(block, self._line)
        self._line += _line_ends(block)
        return block

    def lines(self) -> Iterator[Line]:
        """A line past the limit is refused before it is read whole."""
        for number, line in enumerate(iter(lambda: self._stream.readline(MAX_RECORD_CHARACTERS + 2), ""), 1):
            self._check_bytes(line, number)
            if len(line) > MAX_RECORD_CHARACTERS and len(line.rstrip("\r\n")) > MAX_RECORD_CHARACTERS:
                raise too_long(self._name, number)
            if number == 1 and "\0" in line:
                raise InputError(
                    f"{self._name} has NUL characters in its first line. If it is text, name its encoding with "
                    "--encoding, such as utf-16-le."
                )
            yield number, line

    def _check_bytes(self, text: str, line: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # "surrogateescape" left the byte in the text, as U+DC80 onwards.
            line += _line_ends(text[: error.start])
            raise InputError(
                f"{self._name} is not {self._encoding} text: line {line} has the byte "
                f"0x{ord(text[error.start]) & 0xFF:02X}. {_NAME_THE_ENCODING}"
            ) from None


@contextlib.contextmanager
def open_text(path: Source, encoding: str | None = None) -> Iterator[TextReader]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the name of a file, not {type(path).__name__}.")
    name, codec, encoding = display_name(path), _codec(encoding), encoding or "UTF-8"
    with _open_bytes(path) as binary:
        stream = io.TextIOWrapper(binary, encoding=codec, errors="surrogateescape", newline="")
        try:
            yield TextReader(stream, name, encoding)
        except UnicodeError as error:  # UTF-16 and UTF-32 can fail in ways that no escape covers.
            reason = getattr(error, "reason", error)
            raise InputError(f"{name} is not {encoding} text ({reason}). {_NAME_THE_ENCODING}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name} is not a whole gzip file: {error}.") from None
        finally:
            if not binary.closed:
                stream.detach()  # Or the wrapper would close standard input.


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it into shorter texts or, if it is a JSON array, write it as JSON Lines."
    )


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")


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
