"""Training sets: the ids of many documents in one flat file."""

import codecs
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxformers.errors import InputError
from jaxformers.records.atomic import atomic_file
from jaxformers.records.outputs import NpyStream
from jaxformers.records.records import format_of
from jaxformers.records.streams import content_suffix
from jaxformers.text.pieces import BLOCK_CHARACTERS
from jaxformers.text.tokenizer import Tokenizer, codec_of

TEXT_SUFFIXES = (".txt", ".text", ".md", ".csv", ".tsv", ".jsonl", ".ndjson")

_BLOCK_IDS = 1 << 18
_BLOCK_TEXTS = 1 << 13


def id_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def input_files(paths: Sequence[str], note: Callable[[str], None]) -> list[str]:
    """The paths, with each folder replaced by the text files anywhere below it, in order of name."""
    files = []
    for path in paths:
        folder = Path(path).expanduser()
        if path != "-" and not folder.exists():
            raise InputError(f"There is no file or folder {path}.")
        if path == "-" or not folder.is_dir():
            files.append(path)
            continue
        visible = [
            file
            for file in sorted(folder.rglob("*"))
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        ]
        texts = [str(file) for file in visible if content_suffix(file) in TEXT_SUFFIXES]
        if not texts:
            raise InputError(f"{path} has no file that ends in {', '.join(TEXT_SUFFIXES)}. Name the files.")
        if skipped := len(visible) - len(texts):
            note(f"{path}: skipped {skipped} of its files, which do not end in {', '.join(TEXT_SUFFIXES)}.")
        files += texts
    return files


def corpus_ids(
    tokenizer: Tokenizer,
    files: Sequence[str],
    read: Callable[[str], Iterator[tuple[str, ...]]],
    separator: list[int] | None,
    encoding: str | None,
    format: str | None,
) -> Iterator[np.ndarray]:
    """A plain file is one document, and so is each record that `read` finds in any other."""
    started = False
    between = np.array(separator or [], np.int32)

    def opening() -> np.ndarray:
        nonlocal started
        if started and separator is None:
            raise InputError(
                "This model has no end-of-text token to put between documents. Name a token with "
                "--separator, such as '[SEP]' or '\\n', or give --separator '' for none."
            )
        ids, started = between if started else between[:0], True
        return ids

    for file in files:
        if format_of(file, format) == "text":
            yield opening()
            yield from codec_of(tokenizer).stream_file(file, encoding)
            continue
        for texts in _batches(text for (text,) in read(file)):
            yield np.concatenate([part for ids in codec_of(tokenizer).bare_arrays(texts) for part in (opening(), ids)])


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= BLOCK_CHARACTERS or len(batch) >= _BLOCK_TEXTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def write_ids(path: str, blocks: Iterable[np.ndarray], dtype: np.dtype, context: int | None) -> tuple[int, int]:
    """Write raw ids or a `.npy` file. Returns how many were written, and how many filled no context."""
    row_shape = () if context is None else (context,)
    written, rest = 0, np.empty(0, dtype)
    with atomic_file(path) as stream:
        array = NpyStream(stream, dtype, row_shape) if _is_npy(path) else None
        for block in blocks:
            ids = np.concatenate([rest, block], dtype=dtype, casting="unsafe")
            ids, rest = np.split(ids, [len(ids) - len(ids) % (context or 1)])
            if array:
                array.append(ids.reshape(-1, *row_shape))
            else:
                stream.write(ids.data)
            written += len(ids)
        if context and len(rest) and not written:
            raise InputError(f"The input has {len(rest):,} tokens, too few for --context {context}. Lower it.")
        if array:
            array.finish()
    return written, len(rest)


def read_ids(path: str, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    file, dtype, count = Path(path).expanduser(), id_dtype(tokenizer), -1
    if not file.is_file():
        raise InputError(f"There is no file {path}.")
    offset = 0
    if _is_npy(path):
        dtype, offset, count = _npy_layout(file)
    elif file.stat().st_size % dtype.itemsize:
        raise InputError(
            f"{path} is not a whole number of {dtype.name} ids. Give the --model that it was tokenized with."
        )
    else:
        count = file.stat().st_size // dtype.itemsize
    for start in range(0, count, _BLOCK_IDS):
        ids = np.fromfile(file, dtype, min(_BLOCK_IDS, count - start), offset=offset + start * dtype.itemsize)
        if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
            raise InputError(
                f"{path} holds the id {outside[0]}, but this model's ids run from 0 to "
                f"{tokenizer.vocab_size - 1}. Give the --model that it was tokenized with."
            )
        yield ids


def _npy_layout(file: Path) -> tuple[np.dtype, int, int]:
    with contextlib.suppress(ValueError, EOFError):
        array = np.lib.format.open_memmap(file, mode="r")
        if array.dtype.kind in "iu" and array.flags.c_contiguous:
            return array.dtype, array.offset, array.size
    raise InputError(f"{file} is not a whole .npy file of integer ids in row order.")


def decoded(tokenizer: Tokenizer, blocks: Iterable[np.ndarray]) -> Iterator[str]:
    """The text of the blocks' concatenation. A character may lie across two of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    exact, started, held = codec_of(tokenizer).pipeline.kind == "byte-level", False, ""
    for ids in blocks:
        text = held + decoder.decode(b"".join(map(codec_of(tokenizer).pipeline.spelling, ids.tolist())))
        if not exact:  # Spaces that only join words belong at neither end.
            text = text if started else text.removeprefix(" ")
            text, held = text.removesuffix(" "), " " * text.endswith(" ")
        started = True
        yield text
    yield decoder.decode(b"", final=True)


def _is_npy(path: str) -> bool:
    return Path(path).suffix.lower() == ".npy"
