"""Texts to vectors, by a sentence-transformers recipe, and images too."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.batching.rows import make_rows
from jaxformers.errors import InputError, TextsCut, check_choice, check_integer, warn_caller
from jaxformers.hub.sources import Source
from jaxformers.media.images import is_image
from jaxformers.models.embedding import Colbert, EmbeddingHead, Recipe, Splade, kind_of, recipe_of, without_last_scaling
from jaxformers.models.forward import run
from jaxformers.models.model import Model
from jaxformers.models.parts import argument_of
from jaxformers.models.prompts import unpooled_tokens
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.weights import copy_model
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.runners.colbert import marked_ids, query_rows, skipped_ids, token_vectors
from jaxformers.runners.images import ImageReader
from jaxformers.runners.inputs import Input, in_chunks
from jaxformers.runners.runner import Runner
from jaxformers.runners.similarity import max_sim, similarities
from jaxformers.runners.splade import as_sparse, word_weights
from jaxformers.text.tokenizer import Tokenizer, codec_of


class Embedder(Runner):
    """Embeds texts as sentence-transformers does, and images.

    >>> embedder = jf.Embedder("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, prices = embedder.embed(["A cat sleeps.", "A kitten naps.", "Prices rose."])
    >>> bool(cat @ kitten > cat @ prices)
    True
    """

    _head, _reads = "embedding", ("input_ids", "pixel_values")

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
        """`pooling` is "mean", "first", "last", "max" or "splade", for a checkpoint that has no recipe."""
        check_choice("pooling", pooling, (None, "mean", "first", "last", "max", "splade"))
        self._pooling = pooling
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        self._recipe = recipe_of(self._model.head) or Recipe(max_length=None)

    def _adapted(self, model: Model) -> Model:
        if argument_of(model) == "pixel_values" and model.head_name != "embedding":
            self._pooling = self._pooling or "first"
        if self._pooling is None:
            return model
        if model.head_name == "embedding" or kind_of(model.head) is not None:
            raise InputError(
                "pooling= is for a checkpoint with no recipe, and this one has its own. jf.Encoder pools any."
            )
        model, recipe = copy_model(model), Recipe(poolings=(self._pooling,), max_length=model.config.max_length)
        if self._pooling == "splade":
            if model.head_name != "masked-lm":
                raise InputError('pooling="splade" needs a checkpoint with the "masked-lm" head.')
            model.head.recipe = Recipe(poolings=(), max_length=model.config.max_length, kind=Splade())
            return model
        return Model(
            model.config,
            model.backbone,
            "embedding",
            EmbeddingHead(recipe, model.config.hidden_size),
            model.implementation,
            model.mesh,
            None if ARCHITECTURES[model.config.model_type].needs_decoder_ids else model.decoder,
        )

    def _check_head(self, model: Model, name: str) -> None:
        if not isinstance(kind_of(model.head), Splade):
            super()._check_head(model, name)

    @property
    def dimensions(self) -> int:
        """The length of the vectors that `embed` gives by default."""
        width = self._model.config.vocab_size if isinstance(self._recipe.kind, Splade) else self._model.head.width
        return min(width, self._recipe.truncate_dim or width)

    def similarity(self, a: Any, b: Any) -> Float[np.ndarray, "a b"]:
        """Each of `embed`'s results in `a` against each in `b`, by the recipe's measure. Higher is closer.

        By default that is the cosine; for SPLADE the dot product; and for ColBERT MaxSim, with queries in `a`.
        """
        kind, measure = self._recipe.kind, self._recipe.similarity
        if isinstance(kind, Colbert):
            return max_sim(a, b, is_mean=(measure or "").lower() == "meanmaxsim")
        return similarities(a, b, measure or ("cosine" if kind is None else "dot"))

    def embed(
        self,
        texts: Any,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Any:
        """One vector a text, in input order. Texts past the recipe's length limit are cut, with a warning.

        An image is a `pathlib.Path` or a PIL image. CLIP takes texts and images, also in one list.

        SPLADE gives a `scipy.sparse.csr_array` with a row for each text. ColBERT gives a list with a [tokens, width]
        array for each, and takes them for documents unless `prompt_name` is "query".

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
        check_choice("normalize", normalize, (None, True, False))
        if self._images is not None:
            items, single = self._images.listed(texts)
            if not self._model.config.vocab_size or any(map(is_image, items)):
                vectors = self._with_images(self._images, items, prompt, prompt_name, dimensions, normalize)
                return vectors[0] if single else vectors
            texts = items[0] if single else items
        inputs, single = self._inputs(texts)
        if isinstance(self._recipe.kind, Splade):
            if dimensions is not None or normalize:
                raise InputError(
                    "SPLADE's vectors have a place for each word, so they take no dimensions or normalize."
                )
            prompted = _prompted(choose_prompt(self._model, prompt, prompt_name), inputs)
            return as_sparse(self._run_inputs(self._usual_programs()[0][0], prompted, most_rows=256), self.dimensions)
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, self._model.head.width)
        if isinstance(self._recipe.kind, Colbert):
            found = self._by_token(self._recipe.kind, inputs, prompt, prompt_name)
            dimensions = dimensions or self._recipe.truncate_dim
            each = [self._finished(vectors, dimensions, normalize) for vectors in found]
            return each[0] if single else each
        prompt = choose_prompt(self._model, prompt, prompt_name)
        prompted = _prompted(prompt, inputs)
        skip = unpooled_tokens(self._recipe, prompt, self.tokenizer)
        program = functools.partial(_embed, self._flat, skip=skip)
        vectors = np.empty((len(inputs), dimensions or self.dimensions), np.float32)
        for index, vector in enumerate(self._run_inputs(program, prompted)):
            vectors[index] = self._finished(vector, dimensions, normalize)
        return vectors[0] if single else vectors

    def _with_images(
        self,
        reader: ImageReader,
        items: list[Any],
        prompt: str | None,
        name: str | None,
        dimensions: int | None,
        normalize: bool | None,
    ) -> Float[np.ndarray, "items width"]:
        if dimensions is not None:
            dimensions = check_integer("dimensions", dimensions, 1, self._model.head.width)
        vectors = np.empty((len(items), dimensions or self.dimensions), np.float32)
        are_images = np.array(list(map(is_image, items)), bool)
        if texts := [item for item in items if not is_image(item)]:
            vectors[~are_images] = self.embed(
                texts, prompt=prompt, prompt_name=name, dimensions=dimensions, normalize=normalize
            )
        elif prompt or name:
            raise InputError("A prompt goes before texts, and these are images. Leave it out.")
        found = reader.results(list(filter(is_image, items)))
        for place, vector in zip(np.flatnonzero(are_images), found, strict=True):
            vectors[place] = self._finished(vector, dimensions, normalize)
        return vectors

    def _by_token(self, colbert: Colbert, inputs: list[Any], prompt: str | None, name: str | None) -> list[np.ndarray]:
        codec, is_query = codec_of(self._require_tokenizer()), name == "query"
        prompt = choose_prompt(self._model, prompt, "document" if prompt is None and name is None else name)
        _prompted(prompt, inputs)  # Which refuses ids that would lack it.
        limit = (colbert.query_length if is_query else colbert.document_length) or self._limit
        limit, skipped = min(limit, self._max_length or limit), [] if is_query else skipped_ids(colbert, codec)
        results, truncated, program = list[np.ndarray](), 0, functools.partial(token_vectors, self._flat)
        with self._progress(len(inputs)) as advance:
            for chunk in in_chunks(inputs):
                ids, cut = marked_ids(codec, chunk, prompt, limit) if prompt else self._to_ids(chunk, limit)
                self._check_cut(cut, limit)
                rows = query_rows(self._model, colbert, codec, ids) if is_query else make_rows(self._model.config, ids)
                found = self._run_rows(program, rows, per_token=True, advance=advance)
                kept = np.split(~np.isin(rows.ids, skipped), rows.starts[1:])
                results += [vectors[own] for vectors, own in zip(found, kept, strict=True)]
                truncated += cut
        if truncated:
            warn_caller(TextsCut(truncated, limit))
        return results

    def _finished(self, vector: np.ndarray, dimensions: int | None, normalize: bool | None) -> np.ndarray:
        """These last steps are the host's, so that calls with other options share a program and its batches."""
        recipe_normalizes = self._recipe.ends_normalized
        if normalize is None and not (recipe_normalizes and dimensions):
            return (_unit_length(vector) if recipe_normalizes else vector)[..., : dimensions or self.dimensions]
        vector = vector[..., : dimensions or self.dimensions]
        return vector if normalize is False else _unit_length(vector)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        if isinstance(self._recipe.kind, Splade):
            return [(functools.partial(word_weights, self._flat, splade=self._recipe.kind), False)]
        if isinstance(self._recipe.kind, Colbert):
            return [(functools.partial(token_vectors, self._flat), is_query) for is_query in (False, True)]
        return [(functools.partial(_embed, self._flat, skip=np.int32(0)), False)]


def token_states(
    embedder: Embedder, given: list[Input], prompt_name: str | None, check_tokens: Callable[[int], None]
) -> list[Float[np.ndarray, "length width"]]:
    """What `embed` would pool, or ColBERT's vectors. `check_tokens` is told their number before any is computed."""
    inputs = _prompted(choose_prompt(embedder._model, None, prompt_name), embedder._inputs(given)[0])
    ids, cut = embedder._to_ids(inputs, embedder._limit)
    if isinstance(colbert := embedder._recipe.kind, Colbert):
        check_tokens(sum(max(len(row), colbert.expanded_length or 0) for row in ids))
        return embedder.embed(given, prompt_name=prompt_name)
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


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    if vectors.ndim == 1:  # Several times quicker, which a server of single sentences feels.
        return vectors / max(math.sqrt(vectors @ vectors), 1e-12)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


@Program
def _embed(flat: FlatModel, packed: Packed, skip: Array) -> Array:
    tokens = packed.tokens()._replace(unpooled=skip)
    return run(without_last_scaling(flat.model), tokens, reads_hidden=False, skips_padding=True).outputs["embedding"]


@Program
def _token_states(flat: FlatModel, packed: Packed) -> Array:
    return run(flat.model, packed.tokens(), skips_padding=True).hidden
