"""The `generate` and `score` commands."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import file_options, read_texts
from jaxformers.cli.generation_options import generation_options, given_options
from jaxformers.cli.model_options import ModelChoice, check_files, each_result, model_options
from jaxformers.cli.printing import Streamed, note_cut, write_records
from jaxformers.cli.speculation_options import speculation_options, take_speculation
from jaxformers.errors import InputError

if TYPE_CHECKING:
    from jaxformers.runners.generator import Generator

_DEFAULT_MODEL = "openai-community/gpt2"
_PROMPTS_AT_ONCE = 128


@click.command()
@click.argument("prompt", required=False)
@click.option("--file", metavar="FILE", help='Continue each line or record of a file instead ("-": standard input).')
@model_options(_DEFAULT_MODEL)
@generation_options("64, but an encoder-decoder runs to its end")
@speculation_options
@file_options
def generate(prompt: str | None, file: str | None, model: ModelChoice, output: str | None, **flags: Any) -> None:
    """Continue PROMPT, or with an encoder-decoder answer it, printing the text as it grows.

    With --file, --output or --logprobs, each result is a record instead.
    """
    if (prompt is None) == (file is None):
        raise click.UsageError("Give either a prompt or --file.")
    reading = {name: flags.pop(name) for name in ("column", "encoding", "skip_empty", "format")}
    speculation, options = take_speculation(flags), given_options(flags)
    check_files(file or "-", output)
    generator = model.open(jf.Generator, **speculation)
    if prompt is not None and output is None and "logprobs" not in options:
        _print_continuations(generator, prompt, options)
        return
    prompts = [prompt or ""] if file is None else read_texts(file, reading)
    write_records(output, _generation_records(generator, prompts, options, file or "-"))


def _print_continuations(generator: "Generator", prompt: str, options: dict[str, Any]) -> None:
    from jaxformers.text.tokenizer import codec_of

    texts: list[Iterable[str]]
    if options.get("num_beams", 1) == options.get("num_return_sequences", 1) == 1:
        texts = [Streamed(generator.stream(prompt, **options))]
    else:
        texts = [[record["text"]] for record in _generation_records(generator, [prompt], options, "-")]
    # CTRL's tokens carry no space before a word.
    spaces_after_words = generator.tokenizer is not None and codec_of(generator.tokenizer).spaces_after_words
    gap = " " if spaces_after_words and prompt[-1:].strip() else ""
    for pieces in texts:
        # A constrained text is for a program to read, so it stands alone.
        if generator.model.head_name == "causal-lm" and not options.keys() & {"json_schema", "regex", "choices"}:
            click.echo(prompt + gap, nl=False)
        for piece in pieces:
            click.echo(piece, nl=False)
        click.echo()
        note_cut(isinstance(pieces, Streamed) and pieces.is_cut)


def _generation_records(
    generator: "Generator", prompts: Iterable[str], options: dict[str, Any], source: str
) -> Iterator[dict[str, Any]]:
    def generate_some(prompts: list[str]) -> Any:
        return generator.generate(prompts, **options)

    generate_some([])  # Bad options are refused before any prompt is read.
    if "seed" in options:
        # A seeded sample depends on its prompt's place in the call, so that has to be its place in the file.
        prompts = list(prompts)
        results: Iterable[tuple[str, Any]] = zip(prompts, generate_some(prompts), strict=True)
    else:
        results = each_result(generate_some, prompts, source, _PROMPTS_AT_ONCE)
    left_out = {"reasoning", "tool_calls", "activations"}
    left_out |= {
        name for name, option in (("logprobs", "logprobs"), ("parsed", "json_schema")) if option not in options
    }
    cut = 0
    for prompt, result in results:
        for one in result if isinstance(result, list) else [result]:
            record = {"prompt": prompt, **dataclasses.asdict(one)}
            record = {name: value for name, value in record.items() if name not in left_out}
            cut += one.finish_reason == "length"
            yield record
    note_cut(cut)


@click.command()
@click.argument("file")
@model_options(_DEFAULT_MODEL)
@click.option("--whole", is_flag=True, help="Score all the lines or records together, as one text.")
@file_options
def score(file: str, model: ModelChoice, output: str | None, whole: bool, **reading: Any) -> None:
    """Give the log-probability and perplexity of each line or record of FILE.

    The first token of a text is not scored. A text longer than the model's window slides through it.
    """
    from jaxformers.records.outputs import open_writer

    check_files(file, output)
    generator = model.open(jf.Generator)
    texts: Iterable[str] = read_texts(file, reading)
    if whole:
        texts = ["\n".join(texts)]
    with open_writer(output) as writer:
        for text, (total, count) in each_result(
            functools.partial(_totals, generator, model.max_length), texts, "-" if whole else file
        ):
            perplexity = math.exp(-total / count) if count else None
            described = {"file": file} if whole else {"text": text}
            writer.write(described | {"scored_tokens": count, "log_probability": total, "perplexity": perplexity})


def _totals(generator: "Generator", window: int | None, texts: list[str]) -> Iterator[tuple[float, int]]:
    """For each text, the sum of its tokens' log-probabilities, and how many there are."""
    if generator.tokenizer is None:
        raise InputError("The model has no tokenizer to read text with. Put its files in the model's folder.")
    rows, window = [generator.tokenizer.encode(text) for text in texts], window or generator.model.config.max_length
    scores = iter(generator.score([text for text, ids in zip(texts, rows, strict=True) if 1 < len(ids) <= window]))
    for ids in rows:
        count = max(len(ids) - 1, 0)
        if len(ids) > window:
            yield -count * math.log(generator.perplexity(ids)), count
        else:
            yield math.fsum(next(scores)) if count else 0.0, count
