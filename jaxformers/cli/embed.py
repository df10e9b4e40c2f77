"""The `embed` command."""

import functools
import itertools
from typing import Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import file_options, read_texts
from jaxformers.cli.image_files import for_images, image_files
from jaxformers.cli.model_options import ModelChoice, each_result, model_options


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@model_options("sentence-transformers/all-MiniLM-L6-v2", ".npy, .jsonl or .csv")
@click.option("--prompt", help='A text to put before each one, such as "query: ".')
@click.option("--prompt-name", help="One of the checkpoint's own prompts.")
@click.option("--dimensions", type=int, help="Keep only the first so many dimensions.")
@click.option(
    "--pooling", type=click.Choice(["mean", "first", "last", "max", "splade"]), help="For a model with no recipe."
)
@click.option(
    "--normalize/--no-normalize", default=None, help="Scale vectors to unit length (default: as the recipe does)."
)
@file_options
def embed(
    files: tuple[str, ...],
    model: ModelChoice,
    output: str | None,
    prompt: str | None,
    prompt_name: str | None,
    dimensions: int | None,
    pooling: str | None,
    normalize: bool | None,
    **reading: Any,
) -> None:
    """Turn each line or record of FILE into a vector. "-" is standard input.

    Or give images, or folders of them, for which the default model is facebook/dinov2-small.
    """
    from jaxformers.models.embedding import kind_of
    from jaxformers.records.outputs import open_writer

    images = image_files(files, output, reading)
    embedder = (for_images(model, "facebook/dinov2-small") if images else model).open(jf.Embedder, pooling=pooling)
    embed_some = functools.partial(
        embedder.embed, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions, normalize=normalize
    )
    inputs: Any = images or read_texts(files[0], reading)
    nothing, is_dense = embed_some([]), kind_of(embedder.model.head) is None
    if hasattr(nothing, "indptr"):
        embed_some = functools.partial(_as_entries, embed_some)
    # An empty input still has a width, which a .npy file states.
    with open_writer(
        output, array="embedding" if is_dense else None, width=nothing.shape[1] if is_dense else 0
    ) as writer:
        for item, vector in each_result(embed_some, inputs, files[0], unit="image" if images else "text"):
            writer.write({"image" if images else "text": str(item), "embedding": vector})


def _as_entries(embed_some: Any, texts: list[str]) -> list[dict[str, Any]]:
    found = embed_some(texts)
    ends = itertools.pairwise(found.indptr)
    return [{"indices": found.indices[start:end], "values": found.data[start:end]} for start, end in ends]
