"""The flags of every command that reads a user's file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import click

from jaxformers.errors import InputError
from jaxformers.hub.sources import Source
from jaxformers.records.records import FORMATS, read_records

Command = TypeVar("Command", bound=Callable[..., Any])


def file_options(command: Command) -> Command:
    """Give a command the arguments `column`, `encoding`, `skip_empty` and `format`, for `records`."""
    options = [
        click.option(
            "--column",
            multiple=True,
            metavar="NAME",
            help="The column or JSON key with the text (default: text), or its number from 1 if there is no header.",
        ),
        click.option("--encoding", metavar="NAME", help="The input's encoding (default: UTF-8)."),
        click.option("--skip-empty", is_flag=True, help="Drop blank lines and empty texts, and say which."),
        click.option(
            "--format",
            type=click.Choice(FORMATS),
            help="The input's format (default: by its name, and text for standard input). jsonl covers JSON arrays.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def records(
    path: Source, *, column: Sequence[str] = (), most_columns: int = 1, **options: Any
) -> Iterator[tuple[str, ...]]:
    """The file's records, with one text for each `--column`. A command that takes pairs allows two."""
    if len(column) > most_columns:
        raise InputError(f"--column is given {len(column)} times, but this command reads at most {most_columns}.")
    return read_records(path, columns=tuple(column) or (None,), note=note, **options)


def read_texts(path: Source, reading: Mapping[str, Any]) -> Iterator[str]:
    """`records`, for a command that reads one column. `reading` holds the arguments from `file_options`."""
    return (text for (text,) in records(path, **reading))


def note(message: str) -> None:
    click.echo(message, err=True)
