"""The `embed` command."""

import itertools
from typing import Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import file_options, records
from jaxformers.cli.model_options import check_files, model_options, with_progress
from jaxformers.cli.startup import open_runner


@click.command()
@click.argument("file")
@model_options("sentence-transformers/all-MiniLM-L6-v2", ".npy, .jsonl or .csv")
@click.option("--prompt", help='A text to put before each one, such as "query: ".')
@click.option("--prompt-name", help="One of the checkpoint's own prompts.")
@click.option("--dimensions", type=int, help="Keep only the first so many dimensions.")
@file_options
def embed(
    file: str,
    model: str,
    dtype: str | None,
    output: str | None,
    prompt: str | None,
    prompt_name: str | None,
    dimensions: int | None,
    **reading: Any,
) -> None:
    """Turn each line or record of FILE into a vector. "-" is standard input."""
    from jaxformers.records.outputs import open_writer

    check_files(file, output)
    embedder = open_runner(jf.Embedder, model, dtype)
    width = embedder._width(dimensions)
    texts, echoed = itertools.tee(text for (text,) in records(file, **reading))
    with open_writer(output, array="embedding", width=width) as writer:
        for vector in with_progress(embedder._vectors(texts, prompt, prompt_name, width), file):
            writer.write({"text": next(echoed), "embedding": vector})
