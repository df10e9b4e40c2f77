"""Gated DeltaNet: a mixer that keeps a state of fixed size for each sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from jaxformers.kernels.delta_rule import delta_rule
from jaxformers.kernels.delta_rule_xla import DeltaInputs, DeltaWeights
from jaxformers.layers.attention import mixed
from jaxformers.layers.cache import LayerState
from jaxformers.layers.context import Context, Keep
from jaxformers.layers.linear import Layout, Linear, placeholder
from jaxformers.layers.paged_cache import StateLayer
from jaxformers.layers.sharding import heads_spec, on_shards
from jaxformers.layers.specs import DeltaNetSpec
from jaxformers.layers.tokens import Hidden, Places


class Filters(nnx.Module):
    """The convolution's weight, with one filter for each output of `qkv`."""

    def __init__(self, layout: Layout, taps: int) -> None:
        self.weight, self.layout = placeholder(sum(layout.kinds), 1, taps), layout


class DeltaNet(nnx.Module):
    points = ("heads",)

    def __init__(self, width: int, spec: DeltaNetSpec) -> None:
        # Every product's outputs are ordered by key head, so that a mesh cuts between those.
        keys, values = spec.kv_heads * spec.key_depth, spec.heads * spec.value_depth
        layout = Layout(spec.kv_heads, (keys, keys, values))
        self.qkv = Linear(width, sum(layout.kinds), bias=False, sides=("outputs",), layout=layout)
        self.gate = Linear(width, values, bias=False, sides=("outputs",))
        # An error in how fast a head writes or forgets would grow with every token.
        self.rates = Linear(
            width, 2 * spec.heads, bias=False, layout=Layout(spec.kv_heads, (spec.heads,) * 2), exact=True
        )
        self.out = Linear(values, width, bias=False, sides=("inputs", "outputs"))
        self.filters = Filters(layout, spec.taps)
        self.log_decay, self.decay_bias = placeholder(spec.heads), placeholder(spec.heads)
        self.head_scale = placeholder(spec.value_depth)
        self.spec = spec

    def initial(self, name: str, shape: tuple[int, ...], key: Array) -> np.ndarray:
        if name == "log_decay":
            return np.log(jax.random.uniform(key, shape, np.float32, 0.01, 16))
        return np.ones(shape, np.float32)

    def __call__(
        self,
        x: Hidden,
        places: Places,
        past: LayerState | StateLayer | None,
        context: Context,
        residual: Float[Array, "lines kept width"] | None = None,
        keep: Keep | None = None,
    ) -> tuple[Float[Array, "lines kept width"], LayerState | None]:
        """Also returns what a `LayerState` has become."""
        spec, (batch, length, _) = self.spec, x.shape
        products = (
            self.qkv(x, context.at("qkv")),
            self.gate(x, context.at("gate")),
            self.rates(x, context.at("rates")),
        )
        inputs = DeltaInputs(
            *(one.reshape(batch, length, spec.kv_heads, one.shape[-1] // spec.kv_heads) for one in products)
        )
        weights = DeltaWeights(
            self.filters.weight.get_value().reshape(spec.kv_heads, spec.channels, spec.taps),
            self.log_decay.get_value().reshape(spec.kv_heads, -1),
            self.decay_bias.get_value().reshape(spec.kv_heads, -1),
            self.head_scale.get_value(),
        )
        by_head = heads_spec(context.mesh, batch)
        weight_specs = DeltaWeights._make((P(by_head[2]), P(by_head[2]), P(by_head[2]), P()))
        state = None
        if isinstance(past, StateLayer):
            heads = past.advance(inputs, weights, weight_specs, spec.epsilon, context)
        else:
            lines, states = P(by_head[0]), P(by_head[0], by_head[2])
            kernel = functools.partial(delta_rule, epsilon=spec.epsilon, implementation=context.implementation)
            run = on_shards(kernel, context.mesh, (by_head, weight_specs, lines, states), (by_head, states))
            indices = jnp.where(places.mask.query_rows >= 0, places.mask.query_indices, -1)
            heads, state = run(inputs, weights, indices, None if past is None else past.state)
        heads = context.tap("heads", heads.reshape(batch, length, spec.heads, spec.value_depth))
        return mixed(self.out, heads, context, residual, keep), None if state is None else LayerState(state)
