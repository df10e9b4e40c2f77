"""What sits on a backbone. Each head returns the fields that it adds to the model's output."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.linear import linear
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm, Linear, placeholder
from jaxformers.layers.pooling import pool, pool_at
from jaxformers.layers.specs import NormSpec
from jaxformers.layers.tokens import Hidden, Tokens
from jaxformers.models.config import Config


class Features(NamedTuple):
    """What a head may read."""

    hidden: Hidden
    pooled: Float[Array, "rows width"] | None
    tokens: Tokens
    words: Any
    """The word table, if there is one."""


def zero_padding(x: Float[Array, "batch length width"], tokens: Tokens) -> Float[Array, "batch length width"]:
    return jnp.where(tokens.real[..., None], x, 0)


class Transform(NamedTuple):
    """A product, and perhaps a norm, that some heads begin with."""

    activation: str
    norm: bool = False
    bias: bool = True
    norm_bias: bool = True


class _Head(nnx.Module):
    def __init__(self, config: Config, transform: Transform | None, outputs: int | None = None) -> None:
        outputs = outputs or config.hidden_size
        self.dense = (
            Linear(config.hidden_size, outputs, transform.activation, bias=transform.bias) if transform else None
        )
        self.norm = (
            LayerNorm(outputs, NormSpec(config.layer_norm_eps, bias=transform.norm_bias))
            if transform and transform.norm
            else None
        )

    def transformed(self, x: Float[Array, "*rows width"], context: Context) -> Float[Array, "*rows outputs"]:
        if self.dense is not None:
            x = self.dense(x, context.at("dense"))
        return x if self.norm is None else self.norm(x, context)


class LanguageHead(_Head):
    """Scores every word. A tied head holds no table: it reads the backbone's, which so stays one leaf."""

    points = ("features",)

    def __init__(
        self,
        config: Config,
        *,
        bias: bool,
        transform: Transform | None = None,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        """With a `cap`, a tanh keeps the logits within it."""
        width = config.embedding_size or config.hidden_size
        super().__init__(config, transform, width)
        self.decoder = None if config.tie_word_embeddings else Embedding(config.vocab_size, width)
        self.bias = placeholder(config.vocab_size) if bias else None
        self.scale, self.cap = scale, cap

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        return {"logits": zero_padding(self.score(features.hidden, features.words, context), features.tokens)}

    def score(
        self,
        hidden: Float[Array, "*rows width"],
        words: Embedding,
        context: Context,
        only: Int[Array, " vocab"] | None = None,
    ) -> Float[Array, "*rows vocab"]:
        """Of every word, or `only` of some."""
        features = self.transformed(hidden, context)
        features = context.tap("features", features if self.scale == 1 else features * self.scale)
        table, bias = self.decoder or words, None if self.bias is None else self.bias.get_value()
        if only is None:
            logits = table.project(features, bias, context)
        else:
            logits = linear(features, table(only, context), None if bias is None else bias[only], implementation="xla")
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def _classifier_dropout(config: Config) -> float:
    return config.hidden_dropout if config.classifier_dropout is None else config.classifier_dropout


class SequenceHead(_Head):
    """Classifies a row from the pooler's output, its "first" or "last" token, its "mean", or an id's last place."""

    def __init__(
        self, config: Config, reads: str | int, *, transform: Transform | None = None, drops_input: bool = False
    ) -> None:
        super().__init__(config, transform)
        decoder = reads == "last"
        self.classifier = Linear(config.hidden_size, len(config.labels), bias=not decoder)
        self.reads, self.dropout = reads, 0.0 if decoder else _classifier_dropout(config)
        self.input_dropout = self.dropout if drops_input else 0.0

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        x = features.pooled
        if isinstance(self.reads, int):
            x = pool_at(features.hidden, features.tokens, self.reads, "last")
        elif x is None or self.reads != "pooler":
            x = pool(features.hidden, features.tokens.rows, features.tokens.row_count, self.reads)
        x = self.transformed(context.dropout(x, self.input_dropout), context)
        return {"logits": self.classifier(context.dropout(x, self.dropout), context.at("classifier"))}


class FirstAndMeanHead(nnx.Module):
    """Classifies an image from its class token, beside the mean of its patches."""

    def __init__(self, config: Config) -> None:
        self.classifier = Linear(2 * config.hidden_size, len(config.labels))

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        both = jnp.concatenate([features.hidden[:, 0], features.hidden[:, 1:].mean(1)], -1)
        return {"logits": self.classifier(both, context.at("classifier"))}


class TokenHead(_Head):
    def __init__(
        self,
        config: Config,
        *,
        dropout: float | None = None,
        transform: Transform | None = None,
        classes: int | None = None,
    ) -> None:
        super().__init__(config, transform)
        self.classifier = Linear(config.hidden_size, classes or len(config.labels))
        self.dropout = _classifier_dropout(config) if dropout is None else dropout

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        x = context.dropout(self.transformed(features.hidden, context), self.dropout)
        return {"logits": zero_padding(self.classifier(x, context.at("classifier")), features.tokens)}


class SpanHead(TokenHead):
    def __init__(self, config: Config, *, transform: Transform | None = None) -> None:
        super().__init__(config, dropout=config.span_dropout, transform=transform, classes=2)

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        logits = super().__call__(features, context)["logits"]
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}


class ProjectionHead(nnx.Module):
    """An embedding that is a product of the pooled output, and needs no recipe."""

    def __init__(self, config: Config, width: int, first_scale: float | None = None) -> None:
        """With a `first_scale`, it also holds the logarithm of what takes an image's cosine with a text to a logit."""
        self.projection = Linear(config.hidden_size, width, bias=False)
        self.logit_scale = None if first_scale is None else placeholder(1)
        self.width, self.first_scale = width, first_scale

    def initial(self, name: str, shape: tuple[int, ...], key: Array) -> np.ndarray:
        return np.full(shape, self.first_scale, np.float32)

    def __call__(self, features: Features, context: Context) -> dict[str, Array]:
        if features.pooled is None:  # inputs_embeds do not say where a row ends.
            return {}
        return {"embedding": self.projection(features.pooled, context.at("projection"))}
