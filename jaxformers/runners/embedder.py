"""Texts to vectors, by a sentence-transformers recipe."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from jaxformers.batching.packing import Packed
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.models.embedding import EmbeddingHead, Normalize, Recipe, recipe_of
from jaxformers.models.forward import run
from jaxformers.models.model import Model
from jaxformers.models.prompts import unpooled_tokens
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import copy_model
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.runners.inputs import Batch, Input
from jaxformers.runners.runner import Runner
from jaxformers.runners.similarity import similarities
from jaxformers.text.tokenizer import Tokenizer


class Embedder(Runner):
    """Embeds texts as sentence-transformers does.

    >>> embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, prices = embedder.embed(["A cat sleeps.", "A kitten naps.", "Prices rose."])
    >>> bool(cat @ kitten > cat @ prices)
    True
    """

    _head = "embedding"

    def __init__(
        self,
        source_or_model: Source | Model,
        *,
        tokenizer: Tokenizer | Source | None = None,
        dtype: str | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        pooling: str | None = None,
    ) -> None:
        """`pooling` is "mean", "first", "last" or "max", for a checkpoint that has no recipe."""
        check_choice("pooling", pooling, (None, "mean", "first", "last", "max"))
        self._pooling = pooling
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        self._recipe = recipe_of(self._model.head) or Recipe(max_length=None)

    def _adapted(self, model: Model) -> Model:
        if self._pooling is None:
            return model
        if model.head_name == "embedding":
            raise InputError(
                "pooling= is for a checkpoint with no recipe, and this one has its own. jf.Encoder pools any."
            )
        model, recipe = copy_model(model), Recipe(poolings=(self._pooling,), max_length=model.config.max_length)
        return Model(
            model.config,
            model.backbone,
            "embedding",
            EmbeddingHead(recipe, model.config.hidden_size),
            model.implementation,
            model.mesh,
            None if ARCHITECTURES[model.config.model_type].needs_decoder_ids else model.decoder,
        )

    @property
    def dimensions(self) -> int:
        """The length of the vectors that `embed` gives by default."""
        width = self._model.head.width
        return min(width, self._recipe.truncate_dim or width)

    def similarity(self, a: Float[ArrayLike, "a width"], b: Float[ArrayLike, "b width"]) -> Float[np.ndarray, "a b"]:
        """Each vector of `a` against each of `b`, by the recipe's measure, or else by cosine. Higher is closer."""
        return similarities(a, b, self._recipe.similarity or "cosine")

    def embed(
        self,
        texts: str | Iterable[Input] | Batch,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Float[np.ndarray, "*texts width"]:
        """One vector a text, in input order. Texts past the recipe's length limit are cut, with a warning.

        Args:
            prompt: Put before each text, such as e5's "query: ".
            prompt_name: One of the checkpoint's own prompts. Without either, its default prompt applies.
            dimensions: Keep only the first so many, in place of the checkpoint's own `truncate_dim`. Vectors
                that were of unit length are so again.
            normalize: Whether the vectors are scaled to unit length at the end. None follows the recipe.

        >>> embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
        >>> embedder.embed(["A cat sleeps.", "Prices rose."]).shape
        (2, 384)
        """
        inputs, single = self._inputs(texts)
        check_choice("normalize", normalize, (None, True, False))
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, self._model.head.width)
        prompt = choose_prompt(self._model, prompt, prompt_name)
        prompted = _prompted(prompt, inputs)
        skip = unpooled_tokens(self._recipe, prompt, self.tokenizer)
        program = functools.partial(_embed, self._flat, skip=skip)
        vectors = np.empty((len(inputs), dimensions or self.dimensions), np.float32)
        for index, vector in enumerate(self._run_inputs(program, prompted)):
            vectors[index] = self._finished(vector, dimensions, normalize)
        return vectors[0] if single else vectors

    def _finished(self, vector: np.ndarray, dimensions: int | None, normalize: bool | None) -> np.ndarray:
        """These last steps are the host's, so that calls with other options share a program and its batches."""
        recipe_normalizes = _ends_normalized(self._recipe)
        if normalize is None and not (recipe_normalizes and dimensions):
            return (_unit_length(vector) if recipe_normalizes else vector)[: dimensions or self.dimensions]
        vector = vector[: dimensions or self.dimensions]
        return vector if normalize is False else _unit_length(vector)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(functools.partial(_embed, self._flat, skip=np.int32(0)), False)]


def token_states(
    embedder: Embedder, given: list[Input], prompt_name: str | None, check_tokens: Callable[[int], None]
) -> list[Float[np.ndarray, "length width"]]:
    """What `embed` would pool. `check_tokens` is told how many there are, before any is computed."""
    inputs = _prompted(choose_prompt(embedder._model, None, prompt_name), embedder._inputs(given)[0])
    ids, cut = embedder._to_ids(inputs, embedder._limit)
    embedder._check_cut(cut)
    check_tokens(sum(map(len, ids)))
    program = functools.partial(_token_states, embedder._flat)
    return embedder._run_rows(program, embedder._pair_rows(ids, None), per_token=True)


def _prompted(prompt: str, inputs: list[Any]) -> list[Any]:
    if prompt and not all(isinstance(item, str) for item in inputs):
        raise InputError(
            f"The prompt {prompt!r:.60} cannot be put before token ids. "
            'Give the texts, or prompt="" if the ids hold it already.'
        )
    return [prompt + text for text in inputs] if prompt else inputs


def choose_prompt(model: Model, prompt: str | None, name: str | None) -> str:
    recipe = recipe_of(model.head) or Recipe(max_length=None)
    if prompt is not None:
        if name is not None or not isinstance(prompt, str):
            raise InputError(f"Give either a text as prompt or a prompt_name, not {prompt!r} and {name!r}.")
        return prompt
    prompts = dict(recipe.prompts)
    if name is not None and not prompts:
        raise InputError(f"prompt_name={name!r}, but this checkpoint names no prompts. Give the text as prompt.")
    check_choice("prompt_name", name, (None, *prompts))
    return recipe.default_prompt if name is None else prompts[name]


def _ends_normalized(recipe: Recipe) -> bool:
    return recipe.stages[-1:] == (Normalize(),)


def _unit_length(vector: np.ndarray) -> np.ndarray:
    return vector / max(math.sqrt(vector @ vector), 1e-12)


@Program
def _embed(flat: FlatModel, packed: Packed, skip: Array) -> Array:
    """Whole vectors, without the recipe's last scaling."""
    model = flat.model  # Its modules are new, so they may be changed.
    if (recipe := recipe_of(model.head)) is not None:
        stages = recipe.stages[:-1] if _ends_normalized(recipe) else recipe.stages
        model.head.recipe = dataclasses.replace(recipe, stages=stages, truncate_dim=None)
    tokens = packed.tokens()._replace(unpooled=skip)
    return run(model, tokens, reads_hidden=False, skips_padding=True).outputs["embedding"]


@Program
def _token_states(flat: FlatModel, packed: Packed) -> Array:
    return run(flat.model, packed.tokens(), skips_padding=True).hidden
