"""The flags of `generate` and `chat`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import click

from jaxformers.cli.file_options import Command
from jaxformers.errors import InputError


def token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of ids such as 13,198.") from None


def ids_and_bias(text: str) -> tuple[list[int], float]:
    ids, _, bias = text.partition("=")
    try:
        return token_ids(ids), float(bias)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not ids and a bias, such as 13,198=-2.5.") from None


def json_or_file(given: str) -> Any:
    from jaxformers.constraints.schemas import MOST_BYTES
    from jaxformers.records.streams import open_text

    text, name = given, "--json-schema"
    if not given.lstrip().startswith("{"):
        with open_text(given) as file:
            text, name = file.read(10 * MOST_BYTES), given  # Indented, a schema is several times as long.
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} must hold one JSON object of up to {MOST_BYTES:,} bytes: {error}.") from None
    if not isinstance(schema, dict):
        raise InputError(f"{name} must hold one JSON object, not a {type(schema).__name__}.")
    return schema


_IDS = {"type": token_ids, "metavar": "IDS"}
_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "--min-new-tokens": ({"type": int}, "Ban the end token until so many are added."),
    "--do-sample": ({"is_flag": True, "default": None}, "Sample instead of taking the likeliest token."),
    "--no-sample": ({"is_flag": True}, "Do not sample, though the checkpoint's settings say to."),
    "--temperature": ({"type": float}, "Sampling: above 1 is more random, and 0 is greedy."),
    "--top-k": ({"type": int}, "Sampling: keep so many tokens (default: 50; 0 keeps all)."),
    "--top-p": ({"type": float}, "Sampling: keep the likeliest tokens up to this probability."),
    "--min-p": ({"type": float}, "Sampling: drop tokens below this share of the likeliest one's probability."),
    "--seed": ({"type": int}, "Sampling: make it repeatable."),
    "--repetition-penalty": ({"type": float}, "Above 1 discourages earlier tokens; CTRL wants 1.2."),
    "--presence-penalty": ({"type": float}, "Taken from the score of each token that has been generated."),
    "--frequency-penalty": ({"type": float}, "The same, for each time that it has been generated."),
    "--no-repeat-ngram-size": ({"type": int}, "Never repeat a run of so many tokens."),
    "--suppress-tokens": (_IDS, "Tokens never to produce, such as 13,198."),
    "--bad-words-ids": (_IDS | {"multiple": True}, "A run to ban. Repeatable."),
    "--sequence-bias": (
        {"type": ids_and_bias, "metavar": "IDS=BIAS", "multiple": True},
        "Added to the score that completes a run. Repeatable.",
    ),
    "--eos-token-id": (_IDS, "Tokens that end the text."),
    "--stop-strings": ({"metavar": "TEXT", "multiple": True}, "A text to stop before. Repeatable."),
    "--json-schema": ({"metavar": "JSON|FILE"}, "Write a JSON value that meets this schema."),
    "--regex": ({"metavar": "PATTERN"}, "Write a text that matches this as a whole."),
    "--choices": (
        {"metavar": "A,B", "multiple": True},
        "Write one of these. Repeated, each is one choice, commas and all.",
    ),
}
_NOT_FOR_A_CHAT: dict[str, tuple[dict[str, Any], str]] = {
    "--num-beams": ({"type": int}, "Search with so many beams."),
    "--num-return-sequences": ({"type": int}, "Results for each prompt."),
    "--length-penalty": ({"type": float}, "Beams: the power of the length that divides a score."),
    "--early-stopping": ({"type": click.Choice([True, False, "never"], case_sensitive=False)}, "Beams: when to stop."),
    "--forced-bos-token-id": ({"type": int}, "The token that must follow a lone start token."),
    "--forced-eos-token-id": (_IDS, "The last token, if the text reaches its greatest length."),
    "--logprobs": ({"type": int}, "Give each token's log-probability, and so many likeliest others'."),
    "--src-lang": ({"metavar": "CODE"}, "NLLB and M2M-100: the prompts' language, such as eng_Latn."),
    "--tgt-lang": ({"metavar": "CODE"}, "NLLB and M2M-100: the language to translate into."),
    "--control-code": ({"metavar": "CODE"}, "CTRL: the code to put before each prompt."),
}


def generation_options(usual_length: str, streams_only: bool = False) -> Callable[[Command], Command]:
    described = f"The most tokens to add (default: the checkpoint's, or else {usual_length})."
    length = {"--max-new-tokens": ({"type": int}, described)}
    flags: dict[str, tuple[dict[str, Any], str]] = {**length, **_FLAGS, **({} if streams_only else _NOT_FOR_A_CHAT)}

    def decorate(command: Command) -> Command:
        for flag, (settings, description) in reversed(flags.items()):
            command = click.option(flag, help=description, **settings)(command)
        return command

    return decorate


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Generator.generate` that the flags set."""
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    if "json_schema" in options:
        options["json_schema"] = json_or_file(options["json_schema"])
    if len(options.get("choices", ())) == 1:
        options["choices"] = [choice.strip() for choice in options["choices"][0].split(",")]
    if options.pop("no_sample"):
        if options.get("do_sample"):
            raise click.UsageError("Give either --do-sample or --no-sample.")
        options["do_sample"] = False
    return options
