"""What OpenAI's completions and chats share: generating the choices, and sending them whole or as chunks."""

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from jaxformers.decoding.streaming import Piece
from jaxformers.replies.parser import Parts
from jaxformers.runners.generation import Generation
from jaxformers.runners.generator import Generator, generate_for_protocol
from jaxformers.serving.choices import ChatChoice, TextChoice
from jaxformers.serving.routes import Work
from jaxformers.serving.sampling import ChoicesBody

Rivals = Annotated[int, Field(ge=0, le=20)]

CHUNKS = "With `stream`, each event has the answer's form, with what one choice has gained. The last is `[DONE]`."


def length_of(body: ChoicesBody, work: Work, prompt_count: int, default: int) -> int:
    """The most new tokens of each choice."""
    count = prompt_count * (body.n or 1)
    work.settings.check_inputs(count, "prompt")
    return work.settings.length(body.stated_length(), default, count, "max_tokens")


def head_of(prefix: str, kind: str, work: Work) -> dict[str, Any]:
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": work.model_name}


def answer(
    body: ChoicesBody,
    work: Work,
    generator: Generator,
    prompts: list[Any],
    choices: Sequence[ChatChoice | TextChoice],
    head: dict[str, Any],
    length: int,
    rivals: int | None,
) -> Any:
    # Greedy search has one result, which stands for all `n` choices.
    copies = 1 if body.samples else body.n or 1
    no_logprobs: list[Any] | None = None if rivals is None else []

    def emit(chunks: Iterable[dict[str, Any]]) -> None:
        for chunk in chunks:
            work.emit(head | {"choices": [chunk]})

    def send(piece: Piece) -> None:
        for choice in choices[piece.number * copies : (piece.number + 1) * copies]:
            emit(choice.chunks(piece.parts, piece.logprobs or no_logprobs, None))

    if length == 0:
        results = [Generation("", [], 0.0, "length", no_logprobs)] * len(choices)
    else:
        found = generate_for_protocol(
            generator,
            prompts,
            body.options() | {"max_new_tokens": length, "logprobs": rivals},
            may_be_cut=body.stated_length() is None,
            on_piece=send if body.stream else None,
        )
        results = [one for several in found for one in several * copies]

    read, work.tokens_written = work.tokens_read, sum(len(result.token_ids) for result in results)
    usage = {
        "prompt_tokens": read,
        "completion_tokens": work.tokens_written,
        "total_tokens": read + work.tokens_written,
    }
    pairs = zip(choices, results, strict=True)
    if not body.stream:
        whole = [choice.whole(parts_of(result), result.logprobs, result.finish_reason) for choice, result in pairs]
        return head | {"choices": whole, "usage": usage}
    for choice, result in pairs:
        emit(choice.chunks(Parts(), no_logprobs, result.finish_reason))
    if body.stream_options and body.stream_options.include_usage:
        work.emit(head | {"choices": [], "usage": usage})
    work.emit("[DONE]")
    return None


def parts_of(result: Generation) -> Parts:
    return Parts(result.text or "", result.reasoning or "", result.tool_calls)
