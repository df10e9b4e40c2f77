"""Multi-head self-attention."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxformers.kernels.attention import attention
from jaxformers.kernels.attention_xla import (
    Bias,
    added_scores,
    attend,
    attention_weights,
    keep_nan_in_its_row,
    split_joined,
    weighted_values,
)
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.rotary import rotate_heads
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.distances import distance_scores
from jaxformers.layers.linear import LayerNorm, Layout, Linear
from jaxformers.layers.paged_cache import PagedLayer
from jaxformers.layers.sharding import by_heads
from jaxformers.layers.specs import AttentionSpec
from jaxformers.layers.tokens import Places

POINTS = ("query", "key", "value", "scores", "weights", "heads")


class Attention(nnx.Module):
    points = POINTS

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        # One product gives all three, ordered [kv_head, (queries..., key, value), depth], so that cutting its
        # outputs into equal parts cuts between heads. Each query's gate, if any, follows it.
        queries, keys = spec.heads * spec.depth, spec.kv_heads * spec.depth
        layout = Layout(spec.kv_heads, (queries * (1 + spec.gated), keys, keys))
        self.qkv = Linear(width, sum(layout.kinds), bias=spec.bias, sides=("outputs",), layout=layout)
        self.out = Linear(queries, width, bias=spec.out_bias, sides=("inputs", "outputs"))
        self.query_norm, self.key_norm = (
            LayerNorm(size if spec.norms_across_heads else spec.depth, spec.head_norm) if spec.head_norm else None
            for size in (queries, keys)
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
        spec, gates = self.spec, None
        qkv = self._joined(x, context.at("qkv"))
        if spec.gated:
            gates = jax.lax.collapse(qkv[:, :, :, 1:-2:2], 2, 4)
            qkv = jnp.concatenate([qkv[:, :, :, :-2:2], qkv[:, :, :, -2:]], 3)
        qkv = self._normed_and_rotated(qkv, places, context)
        query, key, value = split_joined(qkv)
        query = context.tap("query", query)
        seen = LayerCache(context.tap("key", key), context.tap("value", value))
        if isinstance(past, LayerCache):
            seen = by_heads(_remember, context.mesh, x.shape[0])((past, seen), places.slots)

        if isinstance(past, PagedLayer):
            heads = past.attend(spec, _in_place((query, *seen), qkv, context), places.bias, context)
        else:
            mask = dataclasses.replace(places.mask, causal=spec.causal, window=spec.window)
            heads = attend_to(spec, query, seen, mask, self._bias(places, context), context, self.qkv.is_quantized, qkv)
        if gates is not None:
            heads *= jax.nn.sigmoid(gates.astype(jnp.float32))
        return mixed(self.out, context.tap("heads", heads), context, residual, keep), seen

    def _joined(self, x: Array, context: Context) -> Array:
        spec, qkv = self.spec, self.qkv(x, context, dtype=context.types.heads)
        return qkv.reshape(*x.shape[:2], spec.kv_heads, qkv.shape[-1] // (spec.kv_heads * spec.depth), spec.depth)

    def _normed_and_rotated(self, qkv: Array, places: Places, context: Context) -> Array:
        spec, scales = self.spec, None
        options: dict[str, Any] = {"implementation": context.elementwise}
        if self.query_norm is not None and self.key_norm is not None:
            if spec.rotary is None or spec.norms_across_heads:
                parts = [
                    _normed(self.query_norm, qkv[:, :, :, :-2], context),
                    _normed(self.key_norm, qkv[:, :, :, -2:-1], context),
                ]
                qkv = jnp.concatenate([*parts, qkv[:, :, :, -1:]], 3)
            else:  # The rotation's kernel applies them.
                scales = (self.query_norm.weight.get_value(), self.key_norm.weight.get_value())
                options |= {"epsilon": self.key_norm.spec.epsilon, "offset": self.key_norm.spec.offset}
        if spec.rotary is None:
            return qkv
        return rotate_heads(qkv, places.rotations[spec.rotary], scales, context.live, **options)

    def _bias(self, places: Places, context: Context) -> Bias:
        if self.spec.distances is None or places.distances is None:
            return places.bias
        vectors = context.dropout(places.distances, self.spec.distances.dropout)
        # The product that tokens take, under a name that no hook has.
        queries, keys, _ = split_joined(self._joined(vectors, context.with_live(None).at("distances")))
        return distance_scores(self.spec.distances, places.mask.query_rows.shape[1], queries, keys, self.spec.scale)


def mixed(out: Linear, heads: Array, context: Context, residual: Array | None, keep: Keep | None) -> Array:
    """A mixer's last product, for all tokens or those that are kept."""
    heads = jax.lax.collapse(heads, 2)
    if keep is not None:
        heads, context = keep.pick(heads), context.with_live(keep.live)
    return out(heads.astype(context.types.inner), context.at("out"), residual=residual)


def _normed(norm: LayerNorm, heads: Array, context: Context) -> Array:
    vectors = heads.reshape(*heads.shape[:2], math.prod(heads.shape[2:]) // norm.weight.get_value().size, -1)
    return norm(vectors.astype(jnp.float32), context.with_live(None), dtype=heads.dtype.name).reshape(heads.shape)


def _in_place(parts: tuple[Array, Array, Array], qkv: Array, context: Context) -> tuple[Array, Array, Array]:
    """Whichever of the query, key and value no hook has changed is read from `qkv`, without a copy."""
    if context.sees_scores:
        return parts
    query, key, value = (x if context.is_hooked(name) else qkv for name, x in zip(POINTS, parts, strict=False))
    return query, key, value


def attend_to(
    spec: AttentionSpec,
    query: Array,
    seen: LayerCache,
    mask: Mask,
    bias: Bias,
    context: Context,
    coarse: bool,
    qkv: Array | None = None,
) -> Array:
    """Each head's result. `qkv` is the one product, if any, that the queries and the new keys came from."""
    scale, drop, lines = spec.scale, context.next_dropout(spec.dropout), query.shape[0]
    # A fused kernel never holds the weights, so XLA spells them out when a hook, dropout or a bias by pair needs them.
    if context.sees_scores:
        key, value = keep_nan_in_its_row(*seen, mask)
        biases = added_scores(bias, query, key, mask.distances())
        weights = attention_weights(query, key, mask.dense(), scale, biases, context.hook("scores"))
        weights = weights if drop is None else drop(weights, None)
        return weighted_values(context.tap("weights", weights), value)
    if drop is not None or callable(bias):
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
