"""Images as the FILE arguments of a command that also reads texts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from jaxformers.cli.file_options import note
from jaxformers.cli.model_options import ModelChoice, check_files
from jaxformers.errors import InputError


def image_files(files: Sequence[str], output: str | None, reading: dict[str, Any]) -> list[Path] | None:
    """The images that are named, with those directly in a named folder. None for one file of texts."""
    from jaxformers.media.images import SUFFIXES

    images = []
    for file in files:
        check_files(file, output)
        if (path := Path(file).expanduser()).is_dir():
            inside = sorted(one for one in path.iterdir() if one.is_file() and not one.name.startswith("."))
            own = [one for one in inside if one.suffix.lower() in SUFFIXES]
            if not own:
                raise InputError(f"{file} is a folder with no images in it.")
            if others := sorted(set(inside).difference(own)):
                note(f"Note: left out {len(others)} in {file} that are no images, such as {others[0].name}.")
            images += own
        elif path.suffix.lower() in SUFFIXES:
            images.append(path)
        elif len(files) > 1:
            raise InputError(f"{file} is not named like an image. Give images, or one file of texts.")
    if images and (flag := next((name for name, value in reading.items() if value), None)):
        raise InputError(f"--{flag.replace('_', '-')} is for a file of texts. Leave it out for images.")
    return images or None


def for_images(model: ModelChoice, usual: str) -> ModelChoice:
    """The command's default model reads texts."""
    is_default = click.get_current_context().get_parameter_source("model") is click.core.ParameterSource.DEFAULT
    return model._replace(source=usual) if is_default else model
