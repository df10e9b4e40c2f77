"""What an architecture declares, so that one loader, quantizer and exporter serve them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flax import nnx

from jaxformers.errors import InputError
from jaxformers.layers.attention import Attention
from jaxformers.layers.blocks import Block, FeedForward, Hidden
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, Linear
from jaxformers.layers.tokens import Tokens
from jaxformers.models.config import ACTIVATION_NAMES, SHARED_KEYS, Config, parse_config

Names = Mapping[str, str | tuple[str, ...]]
"""Our module paths to PyTorch's, with `{}` for a layer's number. A tuple is joined into one matrix."""


class Backbone(nnx.Module):
    """Tokens to hidden states."""

    causal: bool
    words: Embedding
    blocks: nnx.List
    pooler: Linear | None

    def __call__(
        self, tokens: Tokens, past: Sequence[LayerCache] | None, context: Context
    ) -> tuple[Hidden, tuple[LayerCache, ...]]:
        raise NotImplementedError

    def embed_words(self, tokens: Tokens, context: Context) -> Hidden:
        return self.words(tokens.ids, context) if tokens.embeds is None else tokens.embeds


def make_blocks(kind: type[Block], config: Config, epsilon: float) -> nnx.List:
    width, heads = config.hidden_size, config.num_attention_heads
    blocks = []
    for index in range(config.num_hidden_layers):
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        attention = Attention(width, heads, scale, config.attention_dropout)
        feed_forward = FeedForward(width, config.intermediate_size, ACTIVATION_NAMES[config.hidden_act])
        blocks.append(kind(attention, feed_forward, width, epsilon, config.hidden_dropout))
    return nnx.List(blocks)


@dataclass(frozen=True)
class HeadSpec:
    torch_class: str
    build: Callable[[Config], nnx.Module]
    names: Names
    """Paths inside the head. One that ends in `weight` or `bias` names that single tensor."""
    needs_pooler: bool = False


@dataclass(frozen=True, kw_only=True)
class Architecture:
    torch_class: str
    prefix: str
    """What PyTorch puts before the backbone's names when there is a head."""
    keys: Mapping[str, tuple[str, Any]]
    """Each `Config` field's key in config.json, and its default."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that would change the maths, with the one value that is implemented."""
    derive: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda given: {}
    """`Config` fields that no single key holds."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    backbone: Callable[[Config], Backbone]
    names: Names
    transposed: bool = False
    """Whether the blocks' matrices are stored [inputs, outputs]."""
    heads: Mapping[str, HeadSpec]
    leftovers: str
    """A pattern for stored tensors that are no weights, or belong to heads that are not implemented."""

    def read_config(self, given: Mapping[str, Any]) -> Config:
        for key, value in self.fixed.items():
            if given.get(key, value) not in (value, None) and (value or given[key]):
                raise InputError(f"{key}={given[key]!r} is not supported. Only {value!r} is implemented.")
        return parse_config({**self.defaults, **given}, {**SHARED_KEYS, **self.keys}, **self.derive(given))
