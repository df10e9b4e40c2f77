"""What `generate` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.text.messages import ToolCall


@dataclass(frozen=True)
class Generation:
    """A prompt's continuation.

    `token_ids` end with the end token, or the token that completed a stop string, if there was one; `text`
    leaves both out, and is None without a tokenizer. `score` is the sum of the tokens' log-probabilities
    under the model, or for beam search the length-penalised score that ranked it. `logprobs` has an entry for each
    token, if that option was given. `finish_reason` is "length" if the text was cut, by a length or by the window.

    A chat's `reasoning` and `tool_calls` are no part of its `text`. `parsed` is the value of a text that meets its
    `json_schema`, and `activations` are those that `capture` names.

    >>> result = jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=1)
    >>> result.text, result.token_ids, result.finish_reason
    (' four', [1440], 'length')
    """

    text: str | None
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[TokenLogprob] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    activations: Mapping[str, np.ndarray] | None = field(default=None, repr=False, compare=False)
