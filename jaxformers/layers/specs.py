"""Descriptions of layers. A family fills these in, and the one forward pass follows them."""

from dataclasses import dataclass
from typing import Literal

from jaxformers.kernels.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    """Consecutive query heads share one of these key and value heads."""
    depth: int
    scale: float
    causal: bool
    window: int | None = None
    """A token sees only those that are fewer than this many places away."""
    rotary: Rotary | None = None
    head_norm_epsilon: float | None = None
    """Set if each query and key goes through an RMS norm before its rotation."""
    bias: bool = True
    out_bias: bool = True
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    attention: AttentionSpec
    cross: AttentionSpec | None = None
    """A decoder's attention to the source, which comes before the feed-forward layer."""
    inner: int
    """The width inside the feed-forward layer."""
    activation: str
    order: Literal["pre", "post"]
    """With "pre", each branch reads a normalised copy. With "post", each sum is normalised."""
    parallel: bool = False
    """Whether the feed-forward layer reads the block's input, and so not what attention has added."""
    gated: bool = False
    """Whether the activation is multiplied by a second, plain product."""
    feed_forward_bias: bool = True
    epsilon: float
    rms_norm: bool = False
    norm_bias: bool = True
    norms_attention: bool = True
    inner_dropout: float = 0.0
    attended_dropout: float = 0.0
    fed_dropout: float = 0.0


@dataclass(frozen=True)
class RelativeBiasSpec:
    """One learnt number for each head and bucket of distances, which all the blocks share."""

    buckets: int
    reach: int
    """From this distance on, all share a bucket."""


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    """From ids to hidden states."""

    vocab_size: int
    width: int
    narrow_width: int | None = None
    """The width of the embeddings, if a product takes them to the blocks' own."""
    word_scale: float = 1.0
    scales_embeds: bool = True
    """Whether that scale also applies to a caller's `inputs_embeds`."""
    learned_positions: int
    """The rows of the position table, if there is one."""
    sinusoids: bool = False
    relative_bias: RelativeBiasSpec | None = None
    segments: int = 0
    """The rows of the segment table, if there is one."""
    types_are_words: bool = False
    """Whether token types are looked up in the word table."""
    dropout: float = 0.0
    last_dropout: float = 0.0
    has_norm: bool = True
    """The stack's own, which comes before "post" blocks or after "pre" ones."""
    epsilon: float
    rms_norm: bool = False
    norm_bias: bool = True
    embedding_norm: bool = False
    """Whether "pre" blocks have a norm before them too."""
    blocks: tuple[BlockSpec, ...]
    schedule: tuple[int, ...]
    """The block that runs at each step. One that runs at several is stored once."""
    pooler: bool = False
    """Whether a row's pooled output is a product of its first token."""
    pooled_token: int | Literal["highest"] | None = None
    """Or else the id, if any, at whose first place the pooled output is read."""
    reports_normed_last: bool = True
    """Whether the last of `hidden_states` is taken after the stack's norm."""

    @property
    def steps(self) -> tuple[BlockSpec, ...]:
        return tuple(self.blocks[index] for index in self.schedule)

    @property
    def causal(self) -> bool:
        return all(block.attention.causal for block in self.blocks)

    @property
    def reads_source(self) -> bool:
        """Whether this is an encoder-decoder's second stack, which has no word table of its own."""
        return self.blocks[0].cross is not None

    @property
    def norms_last(self) -> bool:
        return self.blocks[0].order == "pre"
