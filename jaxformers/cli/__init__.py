"""The `jaxformers` command, a thin layer over the runners. Commands import JAX only once they run."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import click

from jaxformers import __version__
from jaxformers.cli.chat import chat
from jaxformers.cli.convert import convert
from jaxformers.cli.embed import embed
from jaxformers.cli.file_options import note
from jaxformers.cli.generate import generate, score
from jaxformers.cli.info import info
from jaxformers.cli.parity import parity
from jaxformers.cli.serve import serve
from jaxformers.cli.tasks import answer, classify, fill, rerank, tag
from jaxformers.cli.tokenize import detokenize, tokenize
from jaxformers.cli.transcribe import transcribe
from jaxformers.cli.tune import tune
from jaxformers.errors import TextsCut

_TASKS = [embed, generate, chat, score, classify, rerank, tag, answer, fill, transcribe]


@click.group(
    commands=[*_TASKS, serve, tokenize, detokenize, convert, parity, tune, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="jaxformers")
def cli() -> None:
    """Run transformer checkpoints with JAX."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Whatever a user can mend gives one line and a non-zero status."""
    try:
        with _warnings_as_notes():
            return cli.main(arguments, prog_name="jaxformers", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        note(error.format_message())
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (ValueError, OSError) as error:
        return _fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt):
        # Drafts are gone by now. An ordinary exit would wait for the device to finish its queue.
        sys.stdout.flush()
        os._exit(130)


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """A file goes through a runner in several calls, so their counts of cut texts are given as one, at the end."""
    cut: list[TextsCut] = []

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if isinstance(message, TextsCut):
            cut.append(message)
        else:
            note(f"Note: {message}")

    with warnings.catch_warnings(action="always", category=TextsCut):
        warnings.showwarning = show
        yield
    if cut:
        note(f"Note: {TextsCut(sum(one.count for one in cut), cut[0].limit)}")


def _fail(message: str, status: int) -> int:
    note(f"Error: {' '.join(message.split())}")
    return status
