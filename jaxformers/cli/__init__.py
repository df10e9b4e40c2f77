"""The `jaxformers` command, a thin layer over the runners. Commands import JAX only once they run."""

import os
import sys
import warnings
from collections.abc import Sequence

import click

from jaxformers import __version__
from jaxformers.cli.convert import convert
from jaxformers.cli.embed import embed
from jaxformers.cli.file_options import note
from jaxformers.cli.generate import generate, score
from jaxformers.cli.info import info
from jaxformers.cli.parity import parity
from jaxformers.cli.tasks import answer, classify, fill, rerank, tag
from jaxformers.cli.tokenize import detokenize, tokenize


@click.group(
    commands=[embed, generate, score, classify, rerank, tag, answer, fill, tokenize, detokenize, convert, parity, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="jaxformers")
def cli() -> None:
    """Run BERT, GPT-2 and CTRL checkpoints with JAX."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Whatever a user can mend gives one line and a non-zero status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: note(f"Note: {message}")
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


def _fail(message: str, status: int) -> int:
    note(f"Error: {' '.join(message.split())}")
    return status
