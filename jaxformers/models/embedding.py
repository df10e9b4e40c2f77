"""A sentence-transformers recipe, and the heads that follow one: "embedding", and a cross-encoder that pools."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.context import Context
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.module_list import ModuleList
from jaxformers.layers.pooling import pool
from jaxformers.layers.specs import NormSpec
from jaxformers.models.heads import Features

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


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a row's hidden states become its vector or scores, and how a text becomes a row."""

    poolings: tuple[str, ...] = ("mean",)
    """Empty for a cross-encoder that has transformers' classifier, and so only prompts and a limit."""
    stages: tuple[Stage, ...] = ()
    max_length: int | None
    """None for a cross-encoder that leaves the limit to its tokenizer."""
    include_prompt: bool = True
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    similarity: str | None = None
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        return "" if self.default_prompt_name is None else dict(self.prompts)[self.default_prompt_name]


def recipe_of(head: nnx.Module | None) -> Recipe | None:
    return getattr(head, "recipe", None)


def unit_length(x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    # The floor sits inside the root, which keeps the gradient of a zero vector finite.
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


class RecipeHead(nnx.Module):
    """Pools each row, and then applies the stages, which end at `width`."""

    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        self.recipe, self.width = recipe, hidden_size * len(recipe.poolings)
        dense, norms = [], []
        for stage in recipe.stages:
            if isinstance(stage, Dense):
                dense.append(Linear(self.width, stage.outputs, stage.activation, bias=stage.bias))
                self.width = stage.outputs
            elif isinstance(stage, Norm):
                norms.append(LayerNorm(self.width, NormSpec(_NORM_EPSILON)))
        self.dense, self.norms = ModuleList(dense), ModuleList(norms)

    def vectors(self, features: Features, context: Context) -> Float[Array, "rows width"]:
        hidden, tokens = features.hidden, features.tokens
        pooled = [pool(hidden, tokens.rows, tokens.row_count, how, tokens.unpooled) for how in self.recipe.poolings]
        x = jnp.concatenate(pooled, -1)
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
        return {"embedding": self.vectors(features, context)[:, : self.recipe.truncate_dim]}


class ScoreHead(RecipeHead):
    """Stands in for a `SequenceHead`: the last dense stage gives the logits."""

    reads = "recipe"

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        return {"logits": self.vectors(features, context)}
