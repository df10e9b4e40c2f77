"""The flags and the progress bar of every command that runs a model."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from jaxformers.errors import InputError
from jaxformers.threads import MOST_THREADS, VARIABLE

T = TypeVar("T")

# Enough that a runner tokenizes one part while it computes another, and few enough that progress shows.
_CHUNK_CHARACTERS, _CHUNK_ROWS = 600_000, 4096

DTYPE = click.Choice(["float32", "bfloat16", "float16", "int8", "int4"])


def _set_threads(context: click.Context, option: click.Parameter, count: int | None) -> None:
    if count is not None:
        os.environ[VARIABLE] = os.environ["RAYON_NUM_THREADS"] = str(count)  # The second is for tokenizers.


threads_option = click.option(
    "--threads",
    type=click.IntRange(1, MOST_THREADS),
    metavar="N",
    callback=_set_threads,
    expose_value=False,
    help=f"How many compute on a CPU (default: {VARIABLE}, or one for each core).",
)


class ModelChoice(NamedTuple):
    """The flags that say which runner to make."""

    source: str
    dtype: str | None
    revision: str | None
    max_length: int | None

    def open(self, kind: Callable[..., T], **options: Any) -> T:
        gc.freeze()  # Or each full collection, and the one at exit, would walk all that importing JAX has made.
        return kind(self.source, dtype=self.dtype, revision=self.revision, max_length=self.max_length, **options)


def model_options(
    default: str, outputs: str | None = ".jsonl or .csv"
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the arguments `model`, which is a `ModelChoice`, and `output` if it has `outputs`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_choice(
            model: str, dtype: str | None, revision: str | None, max_length: int | None, **rest: Any
        ) -> Any:
            return command(model=ModelChoice(model, dtype, revision, max_length), **rest)

        if outputs is not None:
            click.option("--output", "-o", help=f"A {outputs} file (default: standard output).")(with_choice)
        for option in (
            threads_option,
            click.option("--max-length", type=int, help="The most tokens in a row or window (default: the model's)."),
            click.option("--revision", help="A branch, tag or commit on the Hub."),
            click.option("--dtype", type=DTYPE, help="The weights' type (default: float32, or as saved)."),
            click.option("--model", default=default, show_default=True, help="A Hugging Face name or a folder."),
        ):
            option(with_choice)
        return with_choice

    return decorate


def check_files(source: str, output: str | None) -> None:
    """Refuse, before a model is loaded, an input that is not there or that the output would replace."""
    if source == "-":
        return
    if not (file := Path(source).expanduser()).exists():
        raise InputError(f"There is no file {source}.")
    if output and (target := Path(output).expanduser()).is_file() and target.samefile(file):
        raise InputError(f"{output} is also the input. Choose another --output.")


def each_result(
    method: Callable[[list[T]], Iterable[Any]],
    inputs: Iterable[T],
    source: str,
    most: int = _CHUNK_ROWS,
    unit: str = "text",
) -> Iterator[tuple[T, Any]]:
    """Each input with its result. `method` gets a chunk at a time, so that memory stays flat on a file of any size."""
    from jaxformers.batching.running import chunks
    from jaxformers.programs.heap import trim_heap

    def characters(item: Any) -> int:
        return len(str(item)) if isinstance(item, str | Path) else sum(map(len, item))

    def pairs() -> Iterator[tuple[T, Any]]:
        for part in chunks(inputs, characters, _CHUNK_CHARACTERS, most):
            yield from zip(part, method(part), strict=True)
            trim_heap()

    return _with_progress(pairs(), source, unit)


def _with_progress(results: Iterable[T], source: str, unit: str) -> Iterator[T]:
    """Show a bar on a terminal. It has a total for plain text, whose lines are quick to count."""
    from tqdm import tqdm

    total: Any = None
    if sys.stderr.isatty() and source.endswith(".txt") and (file := Path(source).expanduser()).is_file():
        with file.open("rb") as stream:
            total = sum(block.count(b"\n") for block in iter(lambda: stream.read(2**20), b""))
    return iter(tqdm(results, total=total, unit=unit, disable=None, leave=False))
