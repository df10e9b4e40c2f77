"""A sentence-transformers recipe, and the heads that follow one: "embedding", and a cross-encoder that pools."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.context import Context
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.module_list import ModuleList
from jaxformers.layers.pooling import pool
from jaxformers.layers.specs import NormSpec
from jaxformers.models.heads import Features, zero_padding

_NORM_EPSILON = 1e-5  # PyTorch's default. The stage has no setting for it.


@dataclass(frozen=True)
class Dense:
    outputs: int
    activation: str
    bias: bool


@dataclass(frozen=True)
class Norm:
    """A layer norm, with weights."""


@dataclass(frozen=True)
class Normalize:
    """Scaling to unit length."""


Stage = Dense | Norm | Normalize


@dataclass(frozen=True)
class Splade:
    """A weight for each word of the vocabulary, from a masked language model's logits (Formal et al., 2021)."""

    pooling: str = "max"
    logs_twice: bool = False


@dataclass(frozen=True, kw_only=True)
class Colbert:
    """A vector for each token (Khattab and Zaharia, 2020). Its prompts "query" and "document" begin with markers."""

    query_length: int | None
    document_length: int | None
    expanded_length: int | None
    """If set, mask tokens fill a shorter query up to this."""
    expansion_token: str | None
    attends_to_expansion: bool
    skipped: tuple[str, ...]
    """Tokens of a document that give no vector."""


@dataclass(frozen=True, kw_only=True)
class LogitScore:
    """A language model ranks a document by how much likelier one word is than another to come next."""

    true_token: int
    false_token: int | None
    chat_json: str | None
    """If the pair goes through the chat template: what else that is given."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a row's hidden states become its vector or scores, and how a text becomes a row."""

    poolings: tuple[str, ...] = ("mean",)
    """Empty with a `kind`, and for a cross-encoder that has transformers' classifier."""
    stages: tuple[Stage, ...] = ()
    max_length: int | None
    """None for a cross-encoder that leaves the limit to its tokenizer."""
    include_prompt: bool = True
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    similarity: str | None = None
    truncate_dim: int | None = None
    kind: Splade | Colbert | LogitScore | None = None

    @property
    def ends_normalized(self) -> bool:
        return self.stages[-1:] == (Normalize(),)

    @property
    def default_prompt(self) -> str:
        return "" if self.default_prompt_name is None else dict(self.prompts)[self.default_prompt_name]


def recipe_of(head: nnx.Module | None) -> Recipe | None:
    return getattr(head, "recipe", None)


def without_last_scaling(model: Any) -> Any:
    """Changes a model whose modules are new, so that it gives whole vectors. A runner's host does the rest."""
    if (recipe := recipe_of(model.head)) is not None:
        stages = recipe.stages[:-1] if recipe.ends_normalized else recipe.stages
        model.head.recipe = replace(recipe, stages=stages, truncate_dim=None)
    return model


def kind_of(head: nnx.Module | None) -> Splade | Colbert | LogitScore | None:
    recipe = recipe_of(head)
    return None if recipe is None else recipe.kind


def unit_length(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    # The floor sits inside the root, which keeps the gradient of a zero vector finite.
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


class RecipeHead(nnx.Module):
    """Pools each row, unless it is ColBERT, and then applies the stages, which end at `width`."""

    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        self.recipe, self.width = recipe, hidden_size * max(len(recipe.poolings), 1)
        dense, norms = [], []
        for stage in recipe.stages:
            if isinstance(stage, Dense):
                dense.append(Linear(self.width, stage.outputs, stage.activation, bias=stage.bias))
                self.width = stage.outputs
            elif isinstance(stage, Norm):
                norms.append(LayerNorm(self.width, NormSpec(_NORM_EPSILON)))
        self.dense, self.norms = ModuleList(dense), ModuleList(norms)

    def vectors(self, features: Features, context: Context) -> Float[Array, "*rows width"]:
        hidden, tokens = features.hidden, features.tokens
        pooled = [pool(hidden, tokens.rows, tokens.row_count, how, tokens.unpooled) for how in self.recipe.poolings]
        x = jnp.concatenate(pooled, -1) if pooled else hidden
        dense, norms = enumerate(self.dense), iter(self.norms)
        for stage in self.recipe.stages:
            if isinstance(stage, Dense):
                index, layer = next(dense)
                x = layer(x, context.at(f"dense.{index}"))
            elif isinstance(stage, Norm):
                x = next(norms)(x, context)
            else:
                x = unit_length(x)
        return x


class EmbeddingHead(RecipeHead):
    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        vectors = self.vectors(features, context)[..., : self.recipe.truncate_dim]
        return {"embedding": vectors if self.recipe.poolings else zero_padding(vectors, features.tokens)}


class ScoreHead(RecipeHead):
    """Stands in for a `SequenceHead`: the last dense stage gives the logits."""

    reads = "recipe"

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        return {"logits": self.vectors(features, context)}
