"""Multi-head self-attention."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.attention import attention
from jaxformers.kernels.attention_xla import (
    attend,
    attention_weights,
    bias_by_pair,
    keep_nan_in_its_row,
    split_joined,
    weighted_values,
)
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.rotary import Rotation, rotate_heads
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.linear import LayerNorm, Linear
from jaxformers.layers.paged_cache import PagedLayer
from jaxformers.layers.sharding import by_heads
from jaxformers.layers.specs import AttentionSpec
from jaxformers.layers.tokens import Places

POINTS = ("query", "key", "value", "scores", "weights", "heads")


class Attention(nnx.Module):
    points = POINTS

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        # One product gives all three, ordered [kv_head, (queries..., key, value), depth], so that cutting its
        # outputs into equal parts cuts between heads.
        self.qkv = Linear(width, (spec.heads + 2 * spec.kv_heads) * spec.depth, bias=spec.bias, sides=("outputs",))
        self.out = Linear(spec.heads * spec.depth, width, bias=spec.out_bias, sides=("inputs", "outputs"))
        self.query_norm, self.key_norm = (
            LayerNorm(spec.depth, spec.head_norm_epsilon, bias=False, rms=True) if spec.head_norm_epsilon else None
            for _ in range(2)
        )
        self.spec = spec

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        places: Places,
        past: LayerCache | PagedLayer | None,
        context: Context,
        residual: Float[Array, "lines kept width"] | None = None,
        keep: Keep | None = None,
    ) -> tuple[Float[Array, "lines kept width"], LayerCache]:
        """Attend, and also return the new keys and values: with those of a `LayerCache`, or else alone."""
        spec, (batch, length, _) = self.spec, x.shape
        qkv = self.qkv(x, context.at("qkv"), dtype=context.types.heads)
        qkv = qkv.reshape(batch, length, spec.kv_heads, spec.heads // spec.kv_heads + 2, spec.depth)
        if spec.rotary is not None:
            qkv = self._rotated(qkv, places.rotations[spec.rotary], context)
        query, key, value = split_joined(qkv)
        query = context.tap("query", query)
        seen = LayerCache(context.tap("key", key), context.tap("value", value))
        if isinstance(past, LayerCache):
            seen = by_heads(_remember, context.mesh, batch)((past, seen), places.slots)

        if isinstance(past, PagedLayer):
            heads = past.attend(spec, _in_place((query, *seen), qkv, context), places.bias, context)
        else:
            mask = dataclasses.replace(places.mask, causal=spec.causal, window=spec.window)
            heads = attend_to(spec, query, seen, mask, places.bias, context, self.qkv.is_quantized, qkv)
        heads = context.tap("heads", heads).reshape(batch, length, spec.heads * spec.depth)
        if keep is not None:
            heads, context = keep.pick(heads), context.with_live(keep.live)
        return self.out(heads.astype(context.types.inner), context.at("out"), residual=residual), seen

    def _rotated(self, qkv: Array, rotation: Rotation, context: Context) -> Array:
        scales, epsilon = None, self.spec.head_norm_epsilon or 0.0
        if self.query_norm is not None and self.key_norm is not None:
            scales = (self.query_norm.weight.get_value(), self.key_norm.weight.get_value())
        return rotate_heads(qkv, rotation, scales, context.live, epsilon=epsilon, implementation=context.elementwise)


def _in_place(parts: tuple[Array, Array, Array], qkv: Array, context: Context) -> tuple[Array, Array, Array]:
    """Whichever of the query, key and value no hook has changed is read from `qkv`, without a copy."""
    if context.is_hooked("scores") or context.is_hooked("weights"):
        return parts
    query, key, value = (x if context.is_hooked(name) else qkv for name, x in zip(POINTS, parts, strict=False))
    return query, key, value


def attend_to(
    spec: AttentionSpec,
    query: Array,
    seen: LayerCache,
    mask: Mask,
    bias: Array | None,
    context: Context,
    coarse: bool,
    qkv: Array | None = None,
) -> Array:
    """Each head's result. `qkv` is the one product, if any, that the queries and the new keys came from."""
    scale, drop, lines = spec.scale, context.next_dropout(spec.dropout), query.shape[0]
    # A fused kernel never holds the weights, so XLA spells them out when a hook or dropout needs them.
    if context.is_hooked("scores") or context.is_hooked("weights"):
        key, value = keep_nan_in_its_row(*seen, mask)
        biases = bias_by_pair(bias, mask.distances())
        weights = attention_weights(query, key, mask.dense(), scale, biases, context.hook("scores"))
        weights = weights if drop is None else drop(weights, None)
        return weighted_values(context.tap("weights", weights), value)
    if drop is not None:
        return attend(query, *keep_nan_in_its_row(*seen, mask), mask, bias, scale=scale, drop=drop)

    parts = (query, *seen)
    if qkv is not None:
        in_place = _in_place(parts, qkv, context)
        parts = (in_place[0], *seen) if mask.cached else in_place

    def fused(operands: tuple[Array, Array, Array], mask: Mask, bias: Array | None) -> Array:
        return attention(*operands, mask, bias, scale=scale, coarse=coarse, implementation=context.implementation)

    return by_heads(fused, context.mesh, lines, tables=1)(parts, mask, bias)


def _remember(caches: tuple[LayerCache, LayerCache], slots: Array) -> LayerCache:
    past, new = caches
    return past.write(jnp.arange(len(slots))[:, None], slots, new)
