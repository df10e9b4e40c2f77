"""The `serve` command."""

import gc
import importlib.util
import os
import re
import signal
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import click

from jaxformers.cli.file_options import note
from jaxformers.cli.model_options import DTYPE, threads_option
from jaxformers.cli.speculation_options import speculation_options, take_speculation
from jaxformers.errors import InputError, TextsCut
from jaxformers.serving.settings import Settings

_KEY_VARIABLE = "JAXFORMERS_API_KEY"


def _limit(flag: str, default: int | None, meaning: str) -> Callable[[Any], Any]:
    return click.option(flag, type=click.IntRange(min=1), metavar="N", default=default, show_default=True, help=meaning)


@click.command()
@click.option("--model", "models", multiple=True, required=True, help="A Hugging Face name or a folder. Repeatable.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--dtype", type=DTYPE, help="The weights' type (default: float32, or as saved).")
@threads_option
@click.option("--api-key", envvar=_KEY_VARIABLE, show_envvar=True, help="Guards every route but /health.")
@click.option("--alias", multiple=True, metavar="NAME=MODEL", help="Another name for a --model. Repeatable.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A host name that clients may use. Repeatable.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="A web site whose pages may call. Repeatable.")
@click.option("--truncate", is_flag=True, help="Cut texts past a model's limit, instead of refusing them.")
@click.option("--accept-token-ids", is_flag=True, help="Take ids in /v1/embeddings as the model's own.")
@speculation_options
@_limit("--cache-mb", None, "Each language model's budget for its cache of keys and values.")
@_limit("--max-audio-mb", Settings.max_audio_mb, "The largest upload of a recording.")
@_limit("--max-audio-seconds", Settings.max_audio_seconds, "The longest recording.")
@_limit("--max-body-mb", Settings.max_body_mb, "The largest JSON body.")
@_limit("--max-inputs", Settings.max_inputs, "The most texts, documents, messages or choices in a request.")
@_limit("--max-new-tokens", Settings.max_new_tokens, "The most tokens that a request may ask for, over all choices.")
@_limit("--max-requests", Settings.max_requests, "The most requests that run or wait at once.")
def serve(models: tuple[str, ...], host: str, port: int, dtype: str | None, cache_mb: int | None, **flags: Any) -> None:
    """Serve models over HTTP, to the clients of OpenAI, Text Embeddings Inference, Cohere and Jina.

    It listens once the models are compiled. SIGTERM lets running requests finish.
    """
    if not all(
        map(importlib.util.find_spec, ("fastapi", "sse_starlette", "python_multipart", "uvicorn", "prometheus_client"))
    ):
        raise click.ClickException('serve needs its extra. In the jaxformers checkout, run `pip install ".[serve]"`.')
    aliases, origins = _aliases(flags.pop("alias"), models), list(map(_origin, flags.pop("allow_origin")))
    hosts = [host.lower(), *map(_host_name, flags.pop("allow_host"))]
    generating = take_speculation(flags) | {"cache_mb": cache_mb}
    settings = Settings(aliases=aliases, allowed_hosts=hosts, allowed_origins=origins, **flags)
    _check_key(settings.api_key)

    from jaxformers.runners.generator import Generator
    from jaxformers.serving.app import make_app
    from jaxformers.serving.catalog import runner_kind
    from jaxformers.serving.listening import make_server, reserve, url_of

    with reserve(host, port) as held, warnings.catch_warnings():
        kinds = {source: runner_kind(source) for source in models}
        if generating["assistant_model"] is not None and Generator not in kinds.values():
            raise InputError("--assistant-model guesses a language model's tokens, but no --model is one.")
        options: dict[type, dict[str, Any]] = {Generator: generating}
        runners = {source: kind(source, dtype=dtype, **options.get(kind, {})) for source, kind in kinds.items()}
        server = make_server(make_app(runners, settings))
        for source, runner in runners.items():
            note(f"Compiling {source}.")
            runner.warm_up()
        # From here on, our warnings are about clients' texts. They would fill the log, and may quote those texts.
        warnings.filterwarnings("ignore", category=TextsCut)
        warnings.filterwarnings("ignore", module="jaxformers")
        # A full collection would stall every request while it walks all that JAX has made so far.
        gc.collect()
        gc.freeze()
        # uvicorn raises the signal again once it has finished, which would then end the process with an error's status.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        held.listen()
        note(f"Serving on {url_of(held)}")
        server.run([held])


def _aliases(given: Sequence[str], models: Sequence[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for alias in given:
        name, _, model = alias.partition("=")
        if not name or model not in models:
            raise InputError(f"--alias {alias} must be NAME=MODEL, where MODEL is one of {', '.join(models)}.")
        if name in models or aliases.setdefault(name, model) != model:
            raise InputError(f"--alias {alias} gives one name to two models.")
    return aliases


def _origin(given: str) -> str:
    """As a browser sends it, with no path and no default port."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise InputError(f"--allow-origin {given} must be a site such as http://localhost:3000, or * for all.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _host_name(given: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", given):
        raise InputError(f"--allow-host {given} must be a name with no port, such as models.example.com, or * for all.")
    return given.lower()


def _check_key(key: str | None) -> None:
    """An empty key is most likely a variable that was never filled in, and must not leave the server open."""
    given = os.environ.get(_KEY_VARIABLE) if key is None else key
    if given is not None and (not given or given != given.strip()):
        raise InputError(f"The key from --api-key or {_KEY_VARIABLE} is empty, or has white space at an end.")
