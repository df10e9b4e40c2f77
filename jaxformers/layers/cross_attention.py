"""A decoder's attention to what the encoder made of the source."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.mask import Mask
from jaxformers.layers.attention import POINTS, attend_to, mixed
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Layout, Linear
from jaxformers.layers.paged_cache import PagedLayer
from jaxformers.layers.specs import AttentionSpec


class Source(NamedTuple):
    """An encoded source, as the decoder reads it. Each row lies in the same line as its target."""

    rows: Int[Array, "batch slots"]
    layers: tuple[LayerCache, ...]


class CrossAttention(nnx.Module):
    points = POINTS

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        self.q = Linear(width, spec.heads * spec.depth, bias=spec.bias, sides=("outputs",))
        # Ordered [kv_head, (key, value), depth].
        layout = Layout(spec.kv_heads, (spec.kv_heads * spec.depth,) * 2)
        self.kv = Linear(width, sum(layout.kinds), bias=spec.bias, sides=("outputs",), layout=layout)
        self.out = Linear(spec.heads * spec.depth, width, bias=spec.out_bias, sides=("inputs", "outputs"))
        self.spec = spec

    def read(self, encoded: Float[Array, "batch slots width"], context: Context) -> LayerCache:
        """The source's keys and values, which serve every step and every beam."""
        kv = self.kv(encoded, context.at("kv"), dtype=context.types.heads)
        kv = kv.reshape(*encoded.shape[:2], self.spec.kv_heads, 2, self.spec.depth)
        return LayerCache(context.tap("key", kv[..., 0, :]), context.tap("value", kv[..., 1, :]))

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        source: LayerCache | PagedLayer,
        mask: Mask | None,
        context: Context,
        residual: Float[Array, "batch length width"] | None = None,
    ) -> Float[Array, "batch length width"]:
        spec, (batch, length, _) = self.spec, x.shape
        query = self.q(x, context.at("q"), dtype=context.types.heads)
        query = context.tap("query", query.reshape(batch, length, spec.heads, spec.depth))
        if isinstance(source, PagedLayer):
            heads = source.attend(spec, (query, None, None), None, context)
        else:
            assert mask is not None
            heads = attend_to(spec, query, source, mask, None, context, self.q.is_quantized)
        return mixed(self.out, context.tap("heads", heads), context, residual, None)
