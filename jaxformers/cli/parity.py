"""The `parity` command."""

import json
from typing import Any

import click

from jaxformers.cli.file_options import file_options, read_texts
from jaxformers.cli.model_options import DTYPE, check_files, threads_option


@click.command()
@click.argument("source")
@click.option("--reference", help="The name or folder that PyTorch reads, if SOURCE is a converted one.")
@click.option("--dtype", type=DTYPE, help="The type to run in here (default: float32, or as saved).")
@click.option("--text", multiple=True, help="A text to compare on, in place of the built-in ones. Repeatable.")
@click.option("--texts", "file", metavar="FILE", help="A file of texts to compare on.")
@click.option("--tolerance", type=float, help="The largest error for float32 (1e-3); the relative one otherwise.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, not a table.")
@threads_option
@file_options
@click.pass_context
def parity(
    context: click.Context,
    source: str,
    reference: str | None,
    dtype: str | None,
    text: tuple[str, ...],
    file: str | None,
    tolerance: float | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Run SOURCE here and in PyTorch, and compare them layer by layer. Exits with 1 past the tolerance."""
    texts = list(text) or None
    if file is not None:
        check_files(file, None)
        texts = [*text, *read_texts(file, reading)]

    from jaxformers.parity.compare import check_parity
    from jaxformers.parity.report import report_as_json

    report = check_parity(source, texts, reference=reference, dtype=dtype, tolerance=tolerance)
    click.echo(json.dumps(report_as_json(report)) if as_json else report)
    context.exit(0 if report.passed else 1)
