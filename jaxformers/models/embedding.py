"""The "embedding" head: a sentence-transformers recipe."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.context import Context
from jaxformers.layers.linear import Linear
from jaxformers.layers.pooling import pool
from jaxformers.models.heads import Features


@dataclass(frozen=True)
class Dense:
    outputs: int
    activation: str
    bias: bool


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a row's hidden states become its vector, and how a text becomes a row."""

    poolings: tuple[str, ...] = ("mean",)
    stages: tuple[Dense | Normalize, ...] = ()
    max_length: int
    include_prompt: bool = True
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    similarity: str | None = None


def unit_length(x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    # The floor sits inside the root, which keeps the gradient of a zero vector finite.
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


class EmbeddingHead(nnx.Module):
    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        self.recipe, self.width = recipe, hidden_size * len(recipe.poolings)
        dense = []
        for stage in recipe.stages:
            if isinstance(stage, Dense):
                dense.append(Linear(self.width, stage.outputs, stage.activation, bias=stage.bias))
                self.width = stage.outputs
        self.dense = nnx.List(dense)

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        hidden, tokens = features.hidden, features.tokens
        pooled = [pool(hidden, tokens.rows, tokens.row_count, how, tokens.unpooled) for how in self.recipe.poolings]
        x = jnp.concatenate(pooled, -1)
        dense_done = 0
        for stage in self.recipe.stages:
            if isinstance(stage, Dense):
                x = self.dense[dense_done](x, context.at(f"dense.{dense_done}"))
                dense_done += 1
            else:
                x = unit_length(x)
        return {"embedding": x}
