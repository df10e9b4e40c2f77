"""The `generate` and `score` commands."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import Command, file_options, records
from jaxformers.cli.model_options import check_files, model_options, with_progress
from jaxformers.cli.startup import open_runner
from jaxformers.text.tokenizer import codec_of

if TYPE_CHECKING:
    from jaxformers.runners.generator import Generator

_DEFAULT_MODEL = "openai-community/gpt2"
_PROMPTS_AT_ONCE = 128


def token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of ids such as 13,198.") from None


def _generation_options(command: Command) -> Command:
    flags: list[tuple[str, dict[str, Any], str]] = [
        ("--max-new-tokens", {"type": int}, "The most tokens to add (default: 64)."),
        ("--min-new-tokens", {"type": int}, "Ban the end token until so many are added."),
        ("--do-sample", {"is_flag": True}, "Sample instead of taking the likeliest token."),
        ("--temperature", {"type": float}, "Sampling: above 1 is more random."),
        ("--top-k", {"type": int}, "Sampling: keep so many tokens (default: 50; 0 keeps all)."),
        ("--top-p", {"type": float}, "Sampling: keep the likeliest tokens up to this probability."),
        ("--seed", {"type": int}, "Sampling: make it repeatable."),
        ("--num-beams", {"type": int}, "Search with so many beams."),
        ("--num-return-sequences", {"type": int}, "Results for each prompt."),
        ("--length-penalty", {"type": float}, "Beams: the power of the length that divides a score."),
        (
            "--early-stopping",
            {"type": click.Choice([True, False, "never"], case_sensitive=False)},
            "Beams: when to stop.",
        ),
        ("--repetition-penalty", {"type": float}, "Above 1 discourages earlier tokens; CTRL wants 1.2."),
        ("--no-repeat-ngram-size", {"type": int}, "Never repeat a run of so many tokens."),
        (
            "--suppress-tokens",
            {"type": token_ids, "metavar": "IDS"},
            "Tokens never to produce, such as 13,198.",
        ),
        (
            "--bad-words-ids",
            {"type": token_ids, "metavar": "IDS", "multiple": True},
            "A run to ban. Repeatable.",
        ),
        ("--eos-token-id", {"type": token_ids, "metavar": "IDS"}, "Tokens that end the text."),
        ("--stop-strings", {"metavar": "TEXT", "multiple": True}, "A text to stop before. Repeatable."),
        ("--control-code", {"metavar": "CODE"}, "CTRL: the code to put before each prompt."),
    ]
    for flag, settings, description in reversed(flags):
        command = click.option(flag, help=description, **settings)(command)
    return command


@click.command()
@click.argument("prompt", required=False)
@click.option("--file", metavar="FILE", help='Continue each line or record of a file instead ("-": standard input).')
@model_options(_DEFAULT_MODEL)
@_generation_options
@file_options
def generate(
    prompt: str | None, file: str | None, model: str, dtype: str | None, output: str | None, **flags: Any
) -> None:
    """Continue PROMPT, printing the text as it grows.

    With --file or --output, each result is a record instead.
    """
    from jaxformers.records.outputs import open_writer

    if (prompt is None) == (file is None):
        raise click.UsageError("Give either a prompt or --file.")
    reading = {name: flags.pop(name) for name in ("column", "encoding", "skip_empty", "format")}
    options = {name: value for name, value in flags.items() if value is not None}
    check_files(file or "-", output)
    generator = open_runner(jf.Generator, model, dtype)
    if prompt is not None and output is None:
        _print_continuations(generator, prompt, options)
        return
    prompts = [prompt or ""] if file is None else (text for (text,) in records(file, **reading))
    with open_writer(output) as writer:
        for record in with_progress(_generation_records(generator, prompts, options), file or "-"):
            writer.write(record)


def _print_continuations(generator: "Generator", prompt: str, options: dict[str, Any]) -> None:
    texts: list[Iterable[str]]
    if options.get("num_beams", 1) == options.get("num_return_sequences", 1) == 1:
        texts = [generator.stream(prompt, **options)]
    else:
        texts = [[record["text"]] for record in _generation_records(generator, [prompt], options)]
    # CTRL's tokens carry no space before a word.
    gap = " " if codec_of(generator._require_tokenizer()).spaces_after_words and prompt[-1:].strip() else ""
    for pieces in texts:
        click.echo(prompt + gap, nl=False)
        for piece in pieces:
            click.echo(piece, nl=False)
        click.echo()


def _generation_records(
    generator: "Generator", prompts: Iterable[str], options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    from jaxformers.batching.running import chunks
    from jaxformers.decoding.options import parse_options

    options = dict(options)
    control_code, done = options.pop("control_code", None), 0
    parsed = parse_options(options, generator.model.config)
    for chunk in chunks(prompts, len, 200_000, _PROMPTS_AT_ONCE):
        results = generator._generate(generator._prompt_ids(chunk, control_code), parsed, first_index=done)
        done += len(chunk)
        for prompt, several in zip(chunk, results, strict=True):
            yield from ({"prompt": prompt, **dataclasses.asdict(one)} for one in several)


@click.command()
@click.argument("file")
@model_options(_DEFAULT_MODEL)
@click.option("--whole", is_flag=True, help="Score all the lines or records together, as one text.")
@file_options
def score(file: str, model: str, dtype: str | None, output: str | None, whole: bool, **reading: Any) -> None:
    """Give the log-probability and perplexity of each line or record of FILE.

    The first token of a text is not scored. A text longer than the model's window slides through it.
    """
    from jaxformers.records.outputs import open_writer
    from jaxformers.runners.runner import in_chunks

    check_files(file, output)
    generator = open_runner(jf.Generator, model, dtype)
    texts: Iterable[str] = (text for (text,) in records(file, **reading))
    if whole:
        texts = ["\n".join(texts)]
    scored = (pair for chunk in in_chunks(texts) for pair in zip(chunk, generator._totals(chunk), strict=True))
    with open_writer(output) as writer:
        for text, (total, count) in with_progress(scored, "-" if whole else file):
            perplexity = math.exp(-total / count) if count else None
            described = {"file": file} if whole else {"text": text}
            writer.write(described | {"scored_tokens": count, "log_probability": total, "perplexity": perplexity})
