"""The runner of a classifier that may be a cross-encoder, with a prompt."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxformers.batching.packing import Packed
from jaxformers.errors import InputError
from jaxformers.models.embedding import recipe_of
from jaxformers.models.forward import run
from jaxformers.models.prompts import unpooled_tokens
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.runners.inputs import Pair
from jaxformers.runners.runner import Runner, head_outputs


class SequenceRunner(Runner):
    _head = "sequence-classification"

    def _logits(
        self, inputs: Sequence[Any], *, paired: bool, truncation: str = "longest_first"
    ) -> Iterator[np.ndarray]:
        """Each input's logits. A cross-encoder's default prompt goes before the first text of a pair."""
        recipe = recipe_of(self._model.head)
        prompt = "" if recipe is None else recipe.default_prompt
        if prompt and paired:
            inputs = [Pair(prompt + pair.first, pair.second) for pair in inputs]
        elif prompt and not all(isinstance(item, str) for item in inputs):
            raise InputError(f"The checkpoint's prompt {prompt!r:.60} cannot be put before token ids. Give the texts.")
        return self._run_inputs(self._program(paired), inputs, truncation=truncation)

    def _program(self, paired: bool) -> functools.partial:
        recipe = recipe_of(self._model.head)
        if paired and recipe is not None and (skip := unpooled_tokens(recipe, recipe.default_prompt, self.tokenizer)):
            return functools.partial(_logits_without_prompt, self._flat, skip=skip)
        return functools.partial(head_outputs, self._flat)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(self._program(paired), paired) for paired in (False, True)]


@Program
def _logits_without_prompt(flat: FlatModel, packed: Packed, skip: Array) -> Array:
    return run(flat.model, packed.tokens()._replace(unpooled=skip)).outputs["logits"]
