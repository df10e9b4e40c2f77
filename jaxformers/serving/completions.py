"""OpenAI's protocol: completions, whole or streamed."""

from typing import Any

from jaxformers.runners.generator import Generator, prompt_logprobs
from jaxformers.runners.runner import token_limit
from jaxformers.serving.answers import Completion
from jaxformers.serving.bodies import as_list
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.choices import Echo, TextChoice
from jaxformers.serving.generating import CHUNKS, Rivals, answer, head_of, length_of
from jaxformers.serving.openai import Inputs, error_shape
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.serving.sampling import ChoicesBody

# Only when `max_tokens` is absent. With null, as in a chat without it, a text may run to the window's end.
_COMPLETION_LENGTH = 16
_MOST_ECHOED_LOGPROBS = 1_000_000


class CompletionBody(ChoicesBody):
    harmless = frozenset({"user"})
    neutral = {"best_of": (1,), "suffix": ("",)}  # noqa: RUF012

    prompt: Inputs
    echo: bool | None = None
    logprobs: Rivals | None = None


def completions(body: CompletionBody, work: Work) -> Any:
    """OpenAI: continue each prompt."""
    generator, prompts, n = work.runner(Generator, body.model), as_list(body.prompt), body.n or 1
    is_given = "max_tokens" in body.model_fields_set
    length = length_of(body, work, len(prompts), token_limit(generator) if is_given else _COMPLETION_LENGTH)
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
    head = head_of("cmpl", "text_completion", work)
    return answer(body, work, generator, prompts, choices, head, length, body.logprobs)


def _check_echo(logprobs: int) -> None:
    """Each choice repeats its prompt with every token's rivals, so a small body can ask for gigabytes."""
    if logprobs > _MOST_ECHOED_LOGPROBS:
        message = f"The echo would hold {logprobs} log-probabilities, but the limit is {_MOST_ECHOED_LOGPROBS}."
        raise Refusal(413, f"{message} Send fewer prompts, or lower `n` or `logprobs`.", field="echo")


ROUTES = [Post("/v1/completions", CompletionBody, completions, Completion, error_shape, events=CHUNKS)]
