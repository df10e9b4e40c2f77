"""How a command gets its runner, with what earlier commands have left in the cache."""

from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from jaxformers.runners.runner import Runner

R = TypeVar("R", bound="Runner")


def open_runner(kind: type[R], source: str, dtype: str | None) -> R:
    from jaxformers.cli.cache import user_cache
    from jaxformers.cli.cached_int8 import int8_runner

    keep_programs(source, dtype)
    if dtype == "int8" and (cache := user_cache()):
        return int8_runner(kind, source, cache)
    return kind(source, dtype=dtype)


def keep_programs(*job: object) -> None:
    """Use the cache for compiled programs until the running command ends. `job` tells its uses apart."""
    from jaxformers.cli.cache import user_cache
    from jaxformers.cli.cached_programs import cached_programs

    if cache := user_cache():
        context = click.get_current_context()
        context.with_resource(cached_programs(cache, context.command.name, *job))
