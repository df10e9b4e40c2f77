"""The `tokenize` and `detokenize` commands. Neither imports JAX."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxformers.cli.file_options import file_options, note, records
from jaxformers.errors import InputError
from jaxformers.records.atomic import atomic_file
from jaxformers.records.records import format_of
from jaxformers.records.streams import content_suffix

if TYPE_CHECKING:
    import numpy as np

    from jaxformers.text.tokenizer import Tokenizer

_model_option = click.option(
    "--model", default="openai-community/gpt2", show_default=True, help="A Hugging Face name or a folder."
)


@click.command()
@click.argument("inputs", nargs=-1, required=True)
@_model_option
@click.option("--output", "-o", required=True, help="A .npy file, or any other name for raw ids.")
@click.option("--separator", metavar="TOKEN", help="The token between documents (default: end of text).")
@click.option("--context", type=click.IntRange(min=1), help="Cut rows of this many tokens; drop the rest.")
@file_options
def tokenize(
    inputs: tuple[str, ...],
    model: str,
    output: str,
    separator: str | None,
    context: int | None,
    **reading: Any,
) -> None:
    """Turn files or folders into a training set of token ids.

    A plain text file is one document, and so is each record of a JSON, JSON Lines, CSV or TSV file.
    Raw ids are little-endian uint16, or uint32 where the vocabulary needs it. "-" is standard input.
    """
    # Imported here so that --help stays quick.
    from tqdm import tqdm

    from jaxformers.text import corpus
    from jaxformers.text.loading import load_tokenizer

    files = corpus.input_files(inputs, note)
    if output == "-" or content_suffix(output) in corpus.TEXT_SUFFIXES or output.lower().endswith(".gz"):
        raise InputError(f"Token ids are raw binary, which {output} does not suggest. End it in .bin or .npy.")
    _check_distinct(output, files)
    formats = {format_of(file, reading["format"]) for file in files}
    if reading["column"] and formats == {"text"}:
        raise InputError("--column is for CSV, TSV and JSON Lines. If the input is one, say so with --format.")
    tokenizer = load_tokenizer(model)
    between, dtype = _separator_ids(tokenizer, separator), corpus.id_dtype(tokenizer)
    blocks = corpus.corpus_ids(
        tokenizer,
        files,
        lambda file: records(file, **reading),
        between,
        reading["encoding"],
        reading["format"],
    )
    started = time.perf_counter()
    with tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as progress:

        def counted() -> Iterator["np.ndarray"]:
            for block in blocks:
                progress.update(len(block))
                yield block

        written, dropped = corpus.write_ids(output, counted(), dtype, context)
    rate = (written + dropped) / (time.perf_counter() - started)
    if context:
        note(f"{written // context:,} contexts of {context:,} tokens; the last {dropped:,} tokens are dropped.")
    note(f"Wrote {written:,} tokens to {output} as {dtype.name}, at {rate:,.0f} tokens a second.")


@click.command()
@click.argument("ids")
@_model_option
@click.option("--output", "-o", help="The text file to write (default: standard output).")
def detokenize(ids: str, model: str, output: str | None) -> None:
    """Turn a file from `tokenize` back into text."""
    from jaxformers.text import corpus
    from jaxformers.text.loading import load_tokenizer

    if content_suffix(ids) in corpus.TEXT_SUFFIXES:
        raise InputError(f"{ids} is named as text. Give the .bin or .npy file that `tokenize` wrote.")
    if output is None or output == "-":
        destination: Any = contextlib.nullcontext(sys.stdout.buffer)
    else:
        _check_distinct(output, [ids])
        destination = atomic_file(output)
    tokenizer = load_tokenizer(model)
    with destination as stream:
        for text in corpus.decoded(tokenizer, corpus.read_ids(ids, tokenizer)):
            stream.write(text.encode())
        stream.flush()


def _separator_ids(tokenizer: "Tokenizer", separator: str | None) -> list[int] | None:
    from jaxformers.text.tokenizer import codec_of

    if separator is None:
        return None if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if separator == "":
        return []
    token = separator.replace("\\n", "\n")
    if (id := codec_of(tokenizer).token_id(token)) is not None:
        return [id]
    # Byte-level vocabularies spell spaces and line breaks in their own way.
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) == 1 and tokenizer.decode(ids) == token:
        return ids
    raise InputError(f"--separator {separator!r} is not one token of this model. Give a token of its vocabulary.")


def _check_distinct(output: str, inputs: list[str]) -> None:
    target = Path(output).expanduser().resolve()
    if target.is_file() and any(Path(file).expanduser().resolve() == target for file in inputs):
        raise InputError(f"{output} is also an input. Give --output another name.")
