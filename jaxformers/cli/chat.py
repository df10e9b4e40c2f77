"""The `chat` command."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import jaxformers as jf
from jaxformers.cli.file_options import note
from jaxformers.cli.generation_options import generation_options, given_options
from jaxformers.cli.model_options import ModelChoice, model_options
from jaxformers.cli.printing import Streamed, note_cut
from jaxformers.cli.speculation_options import speculation_options, take_speculation
from jaxformers.errors import InputError

if TYPE_CHECKING:
    from jaxformers.replies.parser import Parts
    from jaxformers.text.tokenizer import Tokenizer

Message = dict[str, str]

_ROOM_FOR_A_REPLY = 512


@click.command()
@model_options("HuggingFaceTB/SmolLM2-135M-Instruct", outputs=None)
@click.option("--system", metavar="TEXT", help="The system prompt (default: the chat template's own, if any).")
@generation_options("all of a reply", streams_only=True)
@speculation_options
def chat(model: ModelChoice, system: str | None, **flags: Any) -> None:
    """Talk with a model, a line at a time.

    Ctrl-C ends a reply. Ctrl-D or /exit ends the chat, and /clear starts a new one.
    """
    from jaxformers.runners.generator import stream_parts

    speculation, options = take_speculation(flags), given_options(flags)
    generator = model.open(jf.Generator, **speculation)
    if (tokenizer := generator.tokenizer) is None:
        raise InputError(f"{model.source} has no tokenizer to chat with. Put its files in the model's folder.")
    window = model.max_length or generator.model.config.max_length
    room = window - min(options.get("max_new_tokens", min(_ROOM_FOR_A_REPLY, window // 4)), window // 2)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # What cannot work is refused before the user has typed anything.
    tokenizer.apply_chat_template([*opening, {"role": "user", "content": "Hi"}])
    generator.generate([], **options)

    history: list[Message] = []
    for line in _lines():
        if line.strip() == "/clear":
            history = []
            continue
        try:
            history = _fitting(tokenizer, opening, [*history, {"role": "user", "content": line}], room)
        except InputError as error:
            note(f"Note: {error}")
            continue
        reply = _print_reply(Streamed(stream_parts(generator, [*opening, *history], options, _ReasoningShown())))
        history.append({"role": "assistant", "content": reply})


def _lines() -> Iterator[str]:
    """What the user says, until the input ends."""
    is_typed = sys.stdin.isatty()
    if is_typed and sys.platform != "win32":
        import readline  # noqa: F401  (gives `input` its editing keys)
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line


def _fitting(tokenizer: "Tokenizer", opening: list[Message], history: list[Message], room: int) -> list[Message]:
    """`history`, without as many of its first exchanges as must go."""

    def length(messages: list[Message]) -> int:
        return len(tokenizer.encode(tokenizer.apply_chat_template([*opening, *messages]), add_special_tokens=False))

    if length(history) <= room:
        return history
    if (alone := length(history[-1:])) > room:
        raise InputError(f"That message takes {alone} tokens, but there is room for {room}. It was not sent.")
    # Whatever is dropped, the rest is read afresh. Dropping more than is needed spares the next turns that wait.
    kept = history[2:]
    while len(kept) > 1 and length(kept) > 0.75 * room:
        kept = kept[2:]
    dropped = len(history) - len(kept)
    last = history[dropped - 2]["content"]
    note(f"Note: The window is full. Dropped the first {dropped} messages, up to the reply to {last[:40]!r}.")
    return kept


class _ReasoningShown:
    """Prints a reply's reasoning on standard error, and gives back its text."""

    _is_thinking = False

    def __call__(self, parts: "Parts") -> str:
        if parts.reasoning:
            click.secho(parts.reasoning, nl=False, err=True, dim=True)
        self._is_thinking |= bool(parts.reasoning)
        if parts.text and self._is_thinking:
            click.echo(err=True)
            self._is_thinking = False
        return parts.text


def _print_reply(pieces: Streamed) -> str:
    shown = []
    try:
        for piece in pieces:
            shown.append(piece)
            click.echo(piece, nl=False)
    except KeyboardInterrupt:
        pass
    click.echo()
    note_cut(pieces.is_cut)
    return "".join(shown)
