"""The flags for speculative decoding."""

from collections.abc import Callable
from typing import Any

import click


def speculation_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the arguments `prompt_lookup` and `assistant_model`."""
    lookup = click.option(
        "--prompt-lookup/--no-prompt-lookup", default=True, help="Guess tokens from the text so far (default: on)."
    )
    assistant = click.option("--assistant-model", metavar="NAME", help="A smaller model that guesses tokens.")
    return lookup(assistant(command))


def take_speculation(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags.pop(name) for name in ("prompt_lookup", "assistant_model")}
