"""A transformer block, of whichever parts its spec names."""

from typing import Any

from flax import nnx

from jaxformers.layers.attention import Attention
from jaxformers.layers.cache import LayerCache, LayerState
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.convolution import Convolution
from jaxformers.layers.cross_attention import CrossAttention
from jaxformers.layers.delta_net import DeltaNet
from jaxformers.layers.experts import Experts
from jaxformers.layers.feed_forward import FeedForward
from jaxformers.layers.linear import LayerNorm, LayerScale
from jaxformers.layers.paged_cache import PagedLayer, StateLayer
from jaxformers.layers.specs import AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec
from jaxformers.layers.tokens import Hidden, Kept, Places

Past = LayerCache | LayerState | PagedLayer | StateLayer
"""What a mixer keeps of earlier tokens: in a direct call, or in generation's pools."""


class Block(nnx.Module):
    """A mixer, perhaps cross-attention, then a feed-forward layer, each with its norms and a residual connection."""

    points = ("input", "after_attention", "output")

    def __init__(self, width: int, spec: BlockSpec) -> None:
        def norm(is_present: bool) -> LayerNorm | None:
            return LayerNorm(width, spec.norm) if is_present else None

        # A branch's first norm comes before it or after the sum. Its `out_norm` is for what it adds.
        has_first, has_out = spec.order != "branch", spec.order in ("around", "branch")
        self.attention = Attention(width, spec.mixer) if isinstance(spec.mixer, AttentionSpec) else None
        self.delta_net = DeltaNet(width, spec.mixer) if isinstance(spec.mixer, DeltaNetSpec) else None
        self.attention_norm, self.attention_out_norm = norm(has_first and spec.norms_mixer), norm(has_out)
        self.cross_attention = CrossAttention(width, spec.cross) if spec.cross else None
        self.cross_attention_norm = norm(spec.cross is not None)
        kind: Any = Experts if isinstance(spec.feed_forward, ExpertsSpec) else FeedForward
        self.feed_forward = kind(width, spec.feed_forward)
        self.feed_forward_norm, self.feed_forward_out_norm = norm(has_first), norm(has_out)
        self.attention_scale, self.feed_forward_scale = (
            None if spec.layer_scale is None else LayerScale(width, spec.layer_scale) for _ in range(2)
        )
        self.convolution = (
            Convolution(width, spec.convolution, spec.norm, spec.fed_dropout) if spec.convolution else None
        )
        self.spec = spec

    @property
    def mixer(self) -> Any:
        return self.delta_net if self.attention is None else self.attention

    def __call__(
        self,
        x: Hidden,
        places: Places,
        past: Past | None,
        context: Context,
        source: LayerCache | None = None,
        keep: Keep | None = None,
    ) -> tuple[Kept, LayerCache | LayerState | None]:
        """`keep` picks the tokens that go on after the mixer, if not all do."""
        spec = self.spec
        x = given = context.tap("input", x)
        branch = _Branch(
            spec, self.attention_norm, self.attention_out_norm, spec.attended_dropout, self.attention_scale
        )
        read, inner = branch.read(x, context), context.at("delta_net" if self.attention is None else "attention")
        # Cross-attention and a convolution need the tokens in their places, so with those they are picked last.
        early, late = (None, keep) if spec.cross or spec.convolution else (keep, None)
        if early is not None:
            x = given = early.pick(x)
            context = context.with_live(early.live)
        attended, seen = self.mixer(read, places, past, inner, branch.fused(x, context), early)
        x = context.tap("after_attention", branch.added(x, attended, context))

        encoded = past.of_source() if isinstance(past, PagedLayer) else source
        if self.cross_attention is not None and encoded is not None:
            branch = _Branch(spec, self.cross_attention_norm, None, spec.attended_dropout)
            inner = context.at("cross_attention")
            read, residual = branch.read(x, context), branch.fused(x, context)
            x = branch.added(x, self.cross_attention(read, encoded, places.source_mask, inner, residual), context)

        if late is not None and self.convolution is None:
            x, given, context, late = late.pick(x), late.pick(given), context.with_live(late.live), None
        branch = _Branch(
            spec, self.feed_forward_norm, self.feed_forward_out_norm, spec.fed_dropout, self.feed_forward_scale
        )
        read = branch.read(given if spec.parallel else x, context)
        x = branch.added(x, self.feed_forward(read, context.at("feed_forward"), branch.fused(x, context)), context)
        if self.convolution is not None:
            x = self.convolution(given, places.mask.query_rows, context.at("convolution"), x)
        return context.tap("output", x if late is None else late.pick(x)), seen


class _Branch:
    """What lies between the residual stream and one layer."""

    def __init__(
        self,
        spec: BlockSpec,
        norm: LayerNorm | None,
        out_norm: LayerNorm | None,
        dropout: float,
        layer_scale: LayerScale | None = None,
    ) -> None:
        self._layer_scale = layer_scale
        self._in_norm = None if spec.order == "post" else norm
        self._sum_norm = norm if spec.order == "post" else None
        self._out_norm, self._scale, self._dropout = out_norm, spec.branch_scale, dropout

    def read(self, x: Hidden, context: Context) -> Hidden:
        return x if self._in_norm is None else self._in_norm(x, context, dtype=context.types.inner)

    def fused(self, x: Hidden, context: Context) -> Hidden | None:
        """The residual, if the layer's last product can add it: nothing comes between."""
        is_plain = self._sum_norm is None and self._out_norm is None and self._scale == 1 and self._layer_scale is None
        return x if is_plain and not context.drops(self._dropout) else None

    def added(self, x: Hidden, result: Hidden, context: Context) -> Hidden:
        if self.fused(x, context) is not None:
            return result
        result = context.dropout(result, self._dropout)
        if self._out_norm is not None:
            return self._out_norm(result, context, residual=x, adds_after=True)
        result = result if self._scale == 1 else result * self._scale
        result = result if self._layer_scale is None else self._layer_scale(result)
        return x + result if self._sum_norm is None else self._sum_norm(result, context, residual=x)
