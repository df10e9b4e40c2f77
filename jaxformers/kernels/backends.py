"""Choosing among an operation's back ends."""

from typing import Literal, get_args

from jaxformers.files.errors import InputError, check_choice

Implementation = Literal["xla", "native", "pallas"]


def check_implementation(implementation: str | None, operation: str, offered: tuple[str, ...]) -> None:
    """Raise unless `implementation` is None or among those that `operation` has."""
    check_choice("implementation", implementation, (None, *get_args(Implementation)))
    if implementation not in (None, *offered):
        choices = " or ".join(map(repr, offered))
        raise InputError(f"{operation} has no {implementation!r} kernel. Use None, or {choices}.")
