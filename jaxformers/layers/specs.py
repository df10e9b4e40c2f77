"""Descriptions of layers. A family fills these in, and the one forward pass follows them."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from jaxformers.kernels.rotary import Rotary

Order = Literal["pre", "post", "around", "branch"]
"""What is normalised: each branch's input, each sum, each branch's input and output, or its output alone."""


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    rms: bool = False
    bias: bool = True
    offset: float = 0.0
    """Added to the stored scale. Gemma stores it less one."""


@dataclass(frozen=True, kw_only=True)
class DistanceSpec:
    """Disentangled attention (He et al., 2021): tokens also attend to a learnt vector for each distance."""

    span: int
    """The table has so many rows for each direction."""
    reach: int | None
    """If set, the further half of those rows are buckets, which widen geometrically up to this distance."""
    from_queries: bool
    from_keys: bool
    norm: NormSpec | None
    dropout: float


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
    distances: DistanceSpec | None = None
    head_norm: NormSpec | None = None
    """An RMS norm for each query and key, before its rotation."""
    norms_across_heads: bool = False
    """Whether that norm takes all of a token's queries as one vector, and likewise its keys."""
    gated: bool = False
    """Whether each head's result is multiplied by the sigmoid of a further product."""
    bias: bool = True
    out_bias: bool = True
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet (Yang et al., 2025), which keeps a state of fixed size in place of keys and values."""

    heads: int
    kv_heads: int
    """Consecutive heads, which have values of their own, share one of these query and key heads."""
    key_depth: int
    value_depth: int
    taps: int
    """Of the causal convolution."""
    epsilon: float
    causal = True

    @property
    def channels(self) -> int:
        """Of a key head: its query, its key, and its heads' values."""
        return 2 * self.key_depth + self.heads // self.kv_heads * self.value_depth

    @property
    def state_size(self) -> int:
        """Of a key head: its heads' matrices, and the last inputs of its convolution."""
        return self.heads // self.kv_heads * self.key_depth * self.value_depth + (self.taps - 1) * self.channels


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec:
    inner: int
    activation: str
    gated: bool = False
    """Whether the activation is multiplied by a second, plain product."""
    bias: bool = True
    out_bias: bool = True
    dropout: float = 0.0

    @property
    def active_width(self) -> int:
        """The weights that a token uses, for each of its channels."""
        return self.inner * (2 + self.gated)


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Gated feed-forward layers, of which a router picks a few for each token."""

    count: int
    active: int
    inner: int
    activation: str
    renormalizes: bool
    """Whether the shares of the chosen experts are scaled to add up to one."""

    @property
    def active_width(self) -> int:
        return 3 * self.active * self.inner


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    """A third branch, over each token's neighbours in the block's input."""

    taps: int
    activation: str


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    mixer: AttentionSpec | DeltaNetSpec
    cross: AttentionSpec | None = None
    """A decoder's attention to the source, which comes before the feed-forward layer."""
    feed_forward: FeedForwardSpec | ExpertsSpec
    convolution: ConvolutionSpec | None = None
    norm: NormSpec
    order: Order
    norms_mixer: bool = True
    parallel: bool = False
    """Whether the feed-forward layer reads the block's input, and so not what the mixer has added."""
    branch_scale: float = 1.0
    layer_scale: float | None = None
    """If set, each branch has a learnt factor for each channel, which starts at this (Touvron et al., 2021)."""
    attended_dropout: float = 0.0
    fed_dropout: float = 0.0


@dataclass(frozen=True)
class RelativeBiasSpec:
    """One learnt number for each head and bucket of distances, which all the blocks share."""

    buckets: int
    reach: int
    """From this distance on, all share a bucket."""


@dataclass(frozen=True, kw_only=True)
class PatchesSpec:
    """An image becomes a class token, and then a token for each square of pixels."""

    argument: ClassVar[str] = "pixel_values"
    channels: int
    size: tuple[int, int]
    """The height and width that the position table is for."""
    patch: int
    bias: bool = True
    interpolates: bool = False
    """Whether that table is stretched to fit an image of another size."""
    class_spread: float
    """Of a new class token."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, *self.size

    def tokens(self, shape: tuple[Any, ...]) -> int:
        return 1 + (shape[-2] // self.patch) * (shape[-1] // self.patch)


@dataclass(frozen=True, kw_only=True)
class FramesSpec:
    """Two convolutions make a token of every second frame of a spectrogram."""

    argument: ClassVar[str] = "input_features"
    interpolates: ClassVar[bool] = False
    bands: int
    frames: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bands, self.frames

    def tokens(self, shape: tuple[Any, ...]) -> int:
        return shape[-1] // 2


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    """From ids, or an image or a sound, to hidden states."""

    media: PatchesSpec | FramesSpec | None = None
    """What the stack reads, if not ids. Any word table is then the decoder's."""
    vocab_size: int
    width: int
    narrow_width: int | None = None
    """The width of the embeddings, if a product takes them to the blocks' own."""
    word_scale: float = 1.0
    rounds_word_scale: bool = False
    """Whether a 16-bit table takes that scale in its own type."""
    scales_embeds: bool = True
    """Whether that scale also applies to a caller's `inputs_embeds`."""
    learned_positions: int
    """The rows of the position table, if there is one."""
    sinusoid_steps: float | None = None
    """Set for fixed sinusoids, whose rates fall from 1 to 1/10,000 in so many steps."""
    relative_bias: RelativeBiasSpec | None = None
    segments: int = 0
    """The rows of the segment table, if there is one."""
    types_are_words: bool = False
    """Whether token types are looked up in the word table."""
    dropout: float = 0.0
    last_dropout: float = 0.0
    norm: NormSpec | None
    """The stack's own, which comes before "post" blocks or after any others."""
    embedding_norm: bool = False
    """Whether "pre" blocks have a norm before them too."""
    blocks: tuple[BlockSpec, ...]
    schedule: tuple[int, ...]
    """The block that runs at each step. One that runs at several is stored once."""
    pooler: bool = False
    """Whether a row's pooled output is a product of its first token."""
    pooled_token: int | Literal["highest"] | None = None
    """Or else the id, if any, at whose first place the pooled output is read."""
    pools_first: bool = False
    """Or else whether it is the first token's state."""
    norms_only_pooled: bool = False
    """Whether the stack's norm is for that alone, and not for the last hidden states."""
    reports_normed_last: bool = True
    """Whether the last of `hidden_states` is taken after the stack's norm."""

    @property
    def steps(self) -> tuple[BlockSpec, ...]:
        return tuple(self.blocks[index] for index in self.schedule)

    @property
    def causal(self) -> bool:
        return all(block.mixer.causal for block in self.blocks)

    @property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Of the steps that keep keys and values."""
        return tuple(block.mixer for block in self.steps if isinstance(block.mixer, AttentionSpec))

    @property
    def delta_nets(self) -> tuple[DeltaNetSpec, ...]:
        """Of the steps that keep a state."""
        return tuple(block.mixer for block in self.steps if isinstance(block.mixer, DeltaNetSpec))

    @property
    def rotaries(self) -> tuple[Rotary, ...]:
        return tuple(dict.fromkeys(one.rotary for one in self.attentions if one.rotary is not None))

    @property
    def reads_source(self) -> bool:
        """Whether this is an encoder-decoder's second stack, which has no word table of its own."""
        return any(block.cross for block in self.blocks)

    @property
    def norms_last(self) -> bool:
        return self.blocks[-1].order != "post"
