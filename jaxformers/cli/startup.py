"""How a command gets its runner, with what earlier commands have left in the cache."""

from typing import TYPE_CHECKING, Any, TypeVar

import click

from jaxformers.cli.model_options import ModelChoice

if TYPE_CHECKING:
    from jaxformers.runners.runner import Runner

R = TypeVar("R", bound="Runner")


def open_runner(kind: type[R], model: ModelChoice, **options: Any) -> R:
    keep_programs(model.source, model.dtype)
    return kind(model.source, dtype=model.dtype, revision=model.revision, max_length=model.max_length, **options)


def keep_programs(*job: object) -> None:
    """Use the cache for compiled programs until the running command ends. `job` tells its uses apart."""
    from jaxformers.cache.folder import user_cache
    from jaxformers.cli.cached_programs import cached_programs

    if cache := user_cache():
        context = click.get_current_context()
        context.with_resource(cached_programs(cache, context.command.name, *job))
