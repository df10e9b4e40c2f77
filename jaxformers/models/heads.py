"""What sits on a backbone. Each head returns the fields that it adds to the model's output."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.layers.block import Hidden
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm, Linear, placeholder
from jaxformers.layers.pooling import pool
from jaxformers.layers.tokens import Tokens
from jaxformers.models.config import Config


class Features(NamedTuple):
    """What a head may read."""

    hidden: Hidden
    pooled: Float[Array, "rows width"] | None
    tokens: Tokens
    words: Embedding


def zero_padding(x: Float[Array, "batch length width"], tokens: Tokens) -> Float[Array, "batch length width"]:
    return jnp.where(tokens.real[..., None], x, 0)


class LanguageHead(nnx.Module):
    """Scores every word. A tied head holds no table: it reads the backbone's, which so stays one leaf."""

    points = ("features",)

    def __init__(self, config: Config, *, bias: bool, transform: str | None = None) -> None:
        width = config.hidden_size
        self.dense = Linear(width, width, transform) if transform else None
        self.norm = LayerNorm(width, config.layer_norm_eps) if transform else None
        self.decoder = None if config.tie_word_embeddings else Embedding(config.vocab_size, width)
        self.bias = placeholder(config.vocab_size) if bias else None

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        return {"logits": zero_padding(self.score(features.hidden, features.words, context), features.tokens)}

    def score(
        self, hidden: Float[Array, "*rows width"], words: Embedding, context: Context
    ) -> Float[Array, "*rows vocab"]:
        if self.dense is not None and self.norm is not None:
            hidden = self.norm(self.dense(hidden, context.at("dense")), context)
        bias = None if self.bias is None else self.bias.get_value()
        return (self.decoder or words).project(context.tap("features", hidden), bias, context)


def _classifier_dropout(config: Config) -> float:
    return config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout


class SequenceHead(nnx.Module):
    """Classifies a row from the pooler's output, or from its "first" or "last" real token."""

    def __init__(self, config: Config, reads: str, *, transform: str | None = None, drops_input: bool = False) -> None:
        width, decoder = config.hidden_size, reads == "last"
        self.dense = Linear(width, width, transform) if transform else None
        self.classifier = Linear(width, len(config.labels), bias=not decoder)
        self.reads, self.dropout = reads, 0.0 if decoder else _classifier_dropout(config)
        self.input_dropout = self.dropout if drops_input else 0.0

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        x = features.pooled
        if x is None or self.reads != "pooler":
            x = pool(features.hidden, features.tokens.rows, features.tokens.row_count, self.reads)
        if self.dense is not None:
            x = self.dense(context.dropout(x, self.input_dropout), context.at("dense"))
        return {"logits": self.classifier(context.dropout(x, self.dropout), context.at("classifier"))}


class TokenHead(nnx.Module):
    def __init__(self, config: Config, *, dropout: float | None = None) -> None:
        self.classifier = Linear(config.hidden_size, len(config.labels))
        self.dropout = _classifier_dropout(config) if dropout is None else dropout

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        logits = self.classifier(context.dropout(features.hidden, self.dropout), context.at("classifier"))
        return {"logits": zero_padding(logits, features.tokens)}


class SpanHead(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.classifier = Linear(config.hidden_size, 2)
        self.dropout = config.span_dropout

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        logits = self.classifier(context.dropout(features.hidden, self.dropout), context.at("classifier"))
        logits = zero_padding(logits, features.tokens)
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
