"""The `transcribe` command."""

import sys
from pathlib import Path
from typing import Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import note
from jaxformers.cli.model_options import ModelChoice, check_files, model_options
from jaxformers.errors import InputError
from jaxformers.speech.transcript import FORMATS

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
_FILES_AT_ONCE = 16


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@model_options("openai/whisper-base", None)
@click.option("--output", "-o", help="A .txt, .json, .srt or .vtt file, or a folder (default: standard output).")
@click.option(
    "--format", type=click.Choice(list(FORMATS)), help="What to write (default: by --output's name, or text)."
)
@click.option("--language", help="The spoken language, such as fr or french (default: detected).")
@click.option(
    "--task", type=click.Choice(["transcribe", "translate"]), default="transcribe", help="translate gives English."
)
@click.option("--word-timestamps", is_flag=True, help="Time each word. JSON lists them.")
@click.option("--prompt", help="Text that might have come before, such as names in their right spelling.")
@click.option("--num-beams", type=int, help="5 is slower than the default of 1, and on hard recordings more accurate.")
def transcribe(
    files: tuple[str, ...], model: ModelChoice, output: str | None, format: str | None, **options: Any
) -> None:
    """Write down the speech in audio or video files. "-" is standard input."""
    from jaxformers.media.audio import open_audio
    from jaxformers.records.atomic import atomic_file

    format, targets = _targets(files, None if output == "-" else output, format)
    for file, target in zip(files, targets, strict=True):
        check_files(file, target and str(target))
    recordings = [
        open_audio(sys.stdin.buffer.read(), "Standard input") if one == "-" else open_audio(one) for one in files
    ]
    transcriber = model.open(jf.Transcriber)

    from jaxformers.runners.transcriber import transcripts

    for start in range(0, len(files), _FILES_AT_ONCE):
        part = recordings[start : start + _FILES_AT_ONCE]
        for audio, target, transcript in zip(
            part, targets[start:], transcripts(transcriber, part, **options), strict=False
        ):
            if not transcript.segments:
                note(f"Note: no speech was heard in {audio.name}.")
            if target is None:
                click.echo(FORMATS[format](transcript).encode(), nl=False)
                continue
            with atomic_file(target) as stream:
                stream.write(FORMATS[format](transcript).encode())


def _targets(files: tuple[str, ...], output: str | None, format: str | None) -> tuple[str, list[Any]]:
    """The format, and each file's output: a path, or None for standard output. Checked before any work is done."""
    if output is None:
        if len(files) > 1 and format in ("srt", "vtt"):
            raise InputError("Each file needs subtitles of its own. Give a folder as --output.")
        return format or "text", [None] * len(files)
    path = Path(output).expanduser()
    named = next((name for name, suffix in _SUFFIXES.items() if suffix == path.suffix.lower()), None)
    if path.is_dir() or output.endswith("/") or (len(files) > 1 and not path.suffix):
        targets = [path / (Path(file).stem + _SUFFIXES[format or "text"]) for file in files]
        if twice := next((target for target in targets if targets.count(target) > 1), None):
            raise InputError(f"Two of the files would be written to {twice}. Rename one.")
        path.mkdir(parents=True, exist_ok=True)
        return format or "text", targets
    if len(files) > 1:
        raise InputError(f"There are {len(files)} files. Give a folder as --output.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {path.parent}.")
    if (named or format) is None or (named and format and named != format):
        ends = _SUFFIXES[format] if format else " or ".join(_SUFFIXES.values())
        raise InputError(f"Cannot write {format or 'a transcript'} to {output}. End its name in {ends}.")
    return str(named or format), [path]
