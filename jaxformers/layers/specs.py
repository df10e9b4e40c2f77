"""Descriptions of layers. A family fills these in, and the one forward pass follows them."""

from dataclasses import dataclass
from typing import Literal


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
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    attention: AttentionSpec
    inner: int
    """The width inside the feed-forward layer."""
    activation: str
    order: Literal["pre", "post"]
    """With "pre", each branch reads a normalised copy. With "post", each sum is normalised."""
    epsilon: float
    attended_dropout: float = 0.0
    fed_dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    """From ids to hidden states."""

    vocab_size: int
    width: int
    word_scale: float = 1.0
    learned_positions: int | None
    """The rows of the position table. Without one, positions are sinusoids."""
    segments: int = 0
    """The rows of the segment table, if there is one."""
    types_are_words: bool = False
    """Whether token types are looked up in the word table."""
    dropout: float = 0.0
    epsilon: float
    """Of the stack's own norm, which comes before "post" blocks or after "pre" ones."""
    blocks: tuple[BlockSpec, ...]
    schedule: tuple[int, ...]
    """The block that runs at each step. One that runs at several is stored once."""
    pooler: bool = False

    @property
    def steps(self) -> tuple[BlockSpec, ...]:
        return tuple(self.blocks[index] for index in self.schedule)

    @property
    def causal(self) -> bool:
        return all(block.attention.causal for block in self.blocks)

    @property
    def norms_last(self) -> bool:
        return self.blocks[0].order == "pre"
