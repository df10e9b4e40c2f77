"""A user's `logits_processor`."""

import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.decoding.requests import Request
from jaxformers.errors import InputError


def checked_processors(given: Any) -> Sequence[Callable[..., Any]]:
    processors = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, processors)):
        raise InputError(
            f"logits_processor must be a function of (token_ids, logits), or a list of them, not {given!r:.60}."
        )
    return processors


def processed(request: Request, tokens: array.array, given: Float[np.ndarray, " vocab"]) -> Float[np.ndarray, " vocab"]:
    scores = given.copy()
    for processor in request.job.processors:
        returned = processor(np.array(tokens, np.int64), scores)
        if np.shape(returned) != given.shape:
            found = "None" if returned is None else f"the shape {np.shape(returned)}"
            raise InputError(f"A logits_processor must return logits of the shape {given.shape}, but returned {found}.")
        scores = np.array(returned, np.float32)
    if np.isnan(scores).any() and not np.isnan(given).any():
        raise InputError("A logits_processor returned NaN. To ban a token, give it -np.inf.")
    scores = np.minimum(scores, 1e30)  # Infinity less itself would be NaN.
    if request.guide is not None:
        scores[given == -np.inf] = -np.inf
    if scores.max() == -np.inf and request.job.options.num_beams == 1 and request.guide is None:
        raise InputError("A logits_processor banned every token. Leave at least one.")
    return given if scores.max() == -np.inf and request.guide is not None else scores
