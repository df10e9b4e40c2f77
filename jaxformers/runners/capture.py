"""The activations of a generated text, from one more pass over it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformers.decoding.edits import IN_SOURCE_PASS, is_by_head
from jaxformers.decoding.requests import Request
from jaxformers.decoding.step import padded
from jaxformers.inspection.activations import probe
from jaxformers.inspection.captured import Captured
from jaxformers.models.forward import activation_points
from jaxformers.models.model import Model
from jaxformers.models.patterns import matching
from jaxformers.models.replacements import Replacement, replaced, replacements_by_name
from jaxformers.models.weights import copy_model


class Capture:
    def __init__(self, model: Model, capture: Any, replace: Any) -> None:
        points = activation_points(model)
        self._names, self._changes = matching(capture, points, "activation"), replacements_by_name(replace, points)
        self._model = model
        if not any(name.startswith("head.") for name in self._names):  # Every token's logits can take gigabytes.
            self._model = copy_model(model)
            self._model.head = None
            self._changes = {name: own for name, own in self._changes.items() if not name.startswith("head.")}

    def of(self, request: Request, token_ids: Sequence[int]) -> Any:
        """Of the prompt and each new token but the last, which the model never read."""
        text, source = [*request.prompt, *token_ids[:-1]], request.source

        def is_of_source(name: str) -> bool:
            return bool(source and IN_SOURCE_PASS.search(name))

        def edit(name: str) -> Replacement:
            whole = len(source) if is_of_source(name) else 0 if name.startswith("head.") else len(request.prompt)
            length = len(source if is_of_source(name) else text)
            return functools.partial(_as_in_steps, name, self._changes[name], whole, length)

        ids, mask = self._padded(source or text)
        decoder: dict[str, Any] = {}
        if source:
            decoder["decoder_input_ids"], decoder["decoder_attention_mask"] = self._padded(text)
        edits = {name: edit(name) for name in self._changes}
        _, seen = probe(self._model, ids, mask, **decoder, capture=self._names, replace=edits)
        found: dict[str, Any] = Captured()
        for name, x in seen.items():
            queries = len(source if is_of_source(name) else text)
            keys = len(source) if ".cross_attention." in name else queries
            row = np.asarray(x)[0]
            found[name] = np.array(row[:, :queries, :keys] if is_by_head(name) else row[:queries])
        return found

    def _padded(self, ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """To one of a few lengths, since each has its own programs."""
        room = (0, min(padded(max(len(ids), 32)), self._model.config.max_length) - len(ids))
        return np.pad(ids, room)[None], np.pad(np.ones(len(ids), np.int32), room)[None]


def _as_in_steps(name: str, changes: Sequence[Replacement], whole: int, length: int, x: Array) -> Array:
    """An edit saw the first tokens together, and then each one alone."""
    axis, stops = 1 + is_by_head(name), [stop for stop in range(whole, length + 1) if stop]
    *shown, padding = np.split(np.asarray(x), stops, axis)
    return jnp.asarray(np.concatenate([*(replaced(name, jnp.asarray(one), changes) for one in shown), padding], axis))
