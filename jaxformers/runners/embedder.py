"""Texts to vectors, by a sentence-transformers recipe."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.batching.running import FlatModel
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.models.embedding import Normalize, Recipe, unit_length
from jaxformers.models.forward import (
    run,
)
from jaxformers.models.weights import copy_model
from jaxformers.runners.inputs import Batch, Input
from jaxformers.runners.prompts import unpooled_tokens
from jaxformers.runners.runner import Runner


class Embedder(Runner):
    """Embeds texts as sentence-transformers does.

    >>> embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, prices = embedder.embed(["A cat sleeps.", "A kitten naps.", "Prices rose."])
    >>> bool(cat @ kitten > cat @ prices)
    True
    """

    _head = "embedding"

    def embed(
        self,
        texts: str | Iterable[Input] | Batch,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Float[np.ndarray, "*texts width"]:
        """One vector a text, in input order. Texts past the recipe's length limit are cut, with a warning.

        Args:
            prompt: Put before each text, such as e5's "query: ".
            prompt_name: One of the checkpoint's own prompts. Without either, its default prompt applies.
            dimensions: Keep only the first so many, in place of the checkpoint's own `truncate_dim`. Vectors
                that were of unit length are so again.

        >>> embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
        >>> embedder.embed(["A cat sleeps.", "Prices rose."]).shape
        (2, 384)
        """
        inputs, single = self._inputs(texts)
        head = self._model.head
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, head.width)
        width = dimensions or min(head.width, head.recipe.truncate_dim or head.width)
        vectors = np.empty((len(inputs), width), np.float32)
        for index, vector in enumerate(self._vectors(inputs, prompt, prompt_name, dimensions)):
            vectors[index] = vector
        return vectors[0] if single else vectors

    def _vectors(
        self, inputs: Iterable[Input], prompt: str | None, prompt_name: str | None, dimensions: int | None
    ) -> Iterator[np.ndarray]:
        recipe = self._model.head.recipe
        prompt = _choose_prompt(recipe, prompt, prompt_name)
        skip = unpooled_tokens(recipe, prompt, self.tokenizer)
        program = functools.partial(_embed, self._flat, skip=skip, dimensions=dimensions)
        prompted = (prompt + item if isinstance(item, str) else item for item in inputs)
        return self._run_inputs(program, prompted, recipe.max_length)


def _choose_prompt(recipe: Recipe, prompt: str | None, name: str | None) -> str:
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise InputError(f"Give either a text as prompt or a prompt_name, not {prompt!r} and {name!r}.")
        return prompt
    prompts = dict(recipe.prompts)
    if name is not None and not prompts:
        raise InputError(f"prompt_name={name!r}, but this checkpoint names no prompts. Give the text as prompt.")
    check_choice("prompt_name", name, (None, *prompts))
    return recipe.default_prompt if name is None else prompts[name]


@functools.partial(jax.jit, static_argnames="dimensions")
def _embed(flat: FlatModel, packed: Packed, skip: Array, dimensions: int | None) -> Array:
    model = flat.model
    if dimensions is not None:
        model = copy_model(model)
        model.head.recipe = dataclasses.replace(model.head.recipe, truncate_dim=dimensions)
    vectors = run(model, packed.tokens()._replace(unpooled=skip)).outputs["embedding"]
    shortened = dimensions is not None and dimensions < model.head.width
    return unit_length(vectors) if shortened and model.head.recipe.stages[-1:] == (Normalize(),) else vectors
