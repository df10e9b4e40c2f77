"""OpenAI's protocol: completions and chats, whole or streamed."""

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxformers.decoding.streaming import Piece
from jaxformers.runners.generator import Generation, Generator, generate_for_protocol, prompt_logprobs
from jaxformers.runners.runner import token_limit
from jaxformers.serving.bodies import Body, Several, as_list
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.choices import ChatChoice, Echo, TextChoice
from jaxformers.serving.openai import Inputs, error_shape
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.sampling import SamplingBody

Rivals = Annotated[int, Field(ge=0, le=20)]

# Only when `max_tokens` is absent. With null, as in a chat without it, a text may run to the window's end.
_COMPLETION_LENGTH = 16
_MOST_ECHOED_LOGPROBS = 1_000_000

# What huggingface_hub's client sends as the model of a chat when its caller has named none.
_UNNAMED = "dummy"


class CompletionBody(SamplingBody):
    harmless = frozenset({"user"})
    neutral = {"best_of": (1,), "suffix": ("",)}  # noqa: RUF012

    prompt: Inputs
    echo: bool | None = None
    logprobs: Rivals | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    neutral = {"tool_calls": ([],), "annotations": ([],)}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Several[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text, "name": self.name}


class ChatBody(SamplingBody):
    harmless = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    neutral = {  # noqa: RUF012
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }

    messages: Several[Message]
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Rivals | None = None


def completions(body: CompletionBody, work: Work) -> Any:
    """OpenAI: continue each prompt."""
    generator, prompts, n = work.runner(Generator, body.model), as_list(body.prompt), body.n or 1
    is_given = "max_tokens" in body.model_fields_set
    length = _length(body, work, len(prompts), token_limit(generator) if is_given else _COMPLETION_LENGTH)
    if length == 0 and not body.echo:
        raise Refusal(400, "`max_tokens` is 0, which leaves nothing to answer without `echo`.", field="max_tokens")
    tokenizer = tokenizer_of(generator)
    needs_text = body.echo or body.logprobs is not None
    texts = [
        prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if needs_text else "" for prompt in prompts
    ]
    echoes = list(map(Echo, texts))
    if length == 0 or (body.echo and body.logprobs is not None):
        rows = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        _check_echo(sum(map(len, rows)) * n * (1 + (body.logprobs or 0)))
        scores = prompt_logprobs(generator, rows, body.logprobs or 0, body.cache_salt)
        work.tokens_read = sum(map(len, rows)) if length == 0 else 0  # Or generating counts them.
        echoes = list(map(Echo, texts, rows, scores))
    choices = [
        TextChoice(index, tokenizer, echoes[index // n] if body.echo else None, len(texts[index // n]))
        for index in range(len(prompts) * n)
    ]
    head = _head("cmpl", "text_completion", work)
    return _answer(body, work, generator, prompts, choices, head, length, body.logprobs)


def chat(body: ChatBody, work: Work) -> Any:
    """OpenAI: the next message of a conversation."""
    generator = work.runner(Generator, None if body.model == _UNNAMED else body.model)
    work.settings.check_inputs(len(body.messages), "messages")
    length = _length(body, work, 1, token_limit(generator))
    if length == 0:
        raise Refusal(400, "`max_tokens` must be at least 1.", field="max_tokens")
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs` to be true.", field="top_logprobs")
    messages = [message.for_template() for message in body.messages]
    choices = [ChatChoice(index, tokenizer_of(generator)) for index in range(body.n or 1)]
    head = _head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", work)
    rivals = (body.top_logprobs or 0) if body.logprobs else None
    return _answer(body, work, generator, [messages], choices, head, length, rivals)


def _length(body: SamplingBody, work: Work, prompt_count: int, default: int) -> int:
    """The most new tokens of each choice."""
    count, most = prompt_count * (body.n or 1), work.settings.max_new_tokens
    work.settings.check_inputs(count, "prompt")
    length = body.stated_length()
    if length is None:
        length = max(min(default, most // count), 1)
    if count * length > most:
        message = f"The request asks for up to {count * length} new tokens in all, but the limit is {most}."
        raise Refusal(413, f"{message} Lower `max_tokens`.", field="max_tokens")
    return length


def _check_echo(logprobs: int) -> None:
    """Each choice repeats its prompt with every token's rivals, so a small body can ask for gigabytes."""
    if logprobs > _MOST_ECHOED_LOGPROBS:
        message = f"The echo would hold {logprobs} log-probabilities, but the limit is {_MOST_ECHOED_LOGPROBS}."
        raise Refusal(413, f"{message} Send fewer prompts, or lower `n` or `logprobs`.", field="echo")


def _head(prefix: str, kind: str, work: Work) -> dict[str, Any]:
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": work.model_name}


def _answer(
    body: SamplingBody,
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
            emit(choice.chunks(piece.text, piece.logprobs or no_logprobs, None))

    if length == 0:
        results = [Generation("", [], 0.0, "length", no_logprobs)] * len(choices)
    else:
        found = generate_for_protocol(
            generator,
            prompts,
            body.options() | {"max_new_tokens": length, "logprobs": rivals},
            continue_final_message=body.continue_final_message if isinstance(body, ChatBody) else None,
            cache_salt=body.cache_salt,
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
        whole = [choice.whole(result.text or "", result.logprobs, result.finish_reason) for choice, result in pairs]
        return head | {"choices": whole, "usage": usage}
    for choice, result in pairs:
        emit(choice.chunks("", no_logprobs, result.finish_reason))
    if body.stream_options and body.stream_options.include_usage:
        work.emit(head | {"choices": [], "usage": usage})
    return None


ROUTES = [
    Post("/v1/chat/completions", ChatBody, chat, error_shape),
    Post("/v1/completions", CompletionBody, completions, error_shape),
]
