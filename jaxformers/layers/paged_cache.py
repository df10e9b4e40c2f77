"""The pools of pages and of states, as the layers of one traced step see them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxformers.kernels.attention_xla import attention_weights, bias_by_pair, weighted_values
from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.delta_rule import delta_rule_in_slots
from jaxformers.kernels.delta_rule_xla import DeltaInputs, DeltaWeights, Moves
from jaxformers.kernels.paged_attention import paged_attention, visible_keys
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages, read
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.sharding import heads_spec, on_shards, pages_spec, states_spec
from jaxformers.layers.specs import AttentionSpec, StackSpec


class Memory(NamedTuple):
    """All that generation keeps on the device. Under a mesh, each shard of "data" has its own."""

    pages: Pages
    states: Float[Array, "slots layers kv_heads size"] | None = None


def memory_specs(mesh: Mesh | None) -> Any:
    return Memory._make((pages_spec(mesh), states_spec(mesh)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class PagedCache:
    """Each layer replaces `memory` with what it has written."""

    memory: Memory
    implementation: Implementation | None = dataclasses.field(metadata={"static": True})
    is_short: bool = dataclasses.field(metadata={"static": True})
    """Whether sequences seldom pass a thousand tokens."""

    def layers(self, spec: StackSpec, where: PageMap, source: PageMap | None = None, moves: Moves | None = None) -> Any:
        """One for each step. Each pool counts its own kind of layer."""
        paged = (PagedLayer(self, number, where, source) for number in range(len(spec.attentions)))
        states = (StateLayer(self, number, moves) for number in range(len(spec.delta_nets)))
        return tuple(next(paged if isinstance(block.mixer, AttentionSpec) else states) for block in spec.steps)


class StateLayer(NamedTuple):
    cache: PagedCache
    number: int | Int[Array, ""]
    moves: Moves | None

    def advance(
        self, inputs: DeltaInputs, weights: DeltaWeights, weight_specs: Any, epsilon: float, context: Context
    ) -> Array:
        kernel = functools.partial(delta_rule_in_slots, epsilon=epsilon, implementation=context.implementation)
        states, heads = states_spec(context.mesh), heads_spec(context.mesh, len(inputs.qkv))
        run = on_shards(kernel, context.mesh, (states, P(), heads, weight_specs, P(states[0])), (heads, states))
        out, written = run(self.cache.memory.states, jnp.int32(self.number), inputs, weights, self.moves)
        self.cache.memory = self.cache.memory._replace(states=written)
        return out


class PagedLayer(NamedTuple):
    cache: PagedCache
    number: int | Int[Array, ""]
    where: PageMap
    source: PageMap | None = None
    """Where an encoder-decoder's sources lie."""

    def of_source(self) -> "PagedLayer | None":
        return None if self.source is None else PagedLayer(self.cache, self.number, self.source)

    def write(self, new: LayerCache, context: Context) -> None:
        """Every shard sees all of `new`, and `where` has lines for each that say which tokens it keeps."""
        self._run(context, P(None, *heads_spec(context.mesh, 1)[1:]), (None, *new))

    def attend(
        self, spec: AttentionSpec, parts: tuple[Array, Array | None, Array | None], bias: Array | None, context: Context
    ) -> Array:
        """`parts` are the queries, and the keys and values that are to be written first."""
        heads = heads_spec(context.mesh, len(parts[0]))
        if not context.sees_scores:
            is_short = self.cache.is_short
            return self._run(context, heads, parts, bias, scale=spec.scale, window=spec.window, is_short=is_short)
        self._run(context, heads, (None, *parts[1:]))
        return self._spelled_out(spec, parts[0], bias, context)

    def _run(self, context: Context, heads: P, parts: tuple, bias: Array | None = None, **options: Any) -> Any:
        kernel = functools.partial(paged_attention, **options, implementation=self.cache.implementation)
        pages = pages_spec(context.mesh)
        specs = (pages, P(), heads, heads, heads, P(pages[0]), P(heads[2]))
        run = on_shards(kernel, context.mesh, specs, (heads, pages))
        out, written = run(self.cache.memory.pages, jnp.int32(self.number), *parts, self.where, bias)
        self.cache.memory = self.cache.memory._replace(pages=written)
        return out

    def _spelled_out(self, spec: AttentionSpec, query: Array, bias: Array | None, context: Context) -> Array:
        """For hooks on the scores or weights. Each line is then one sequence, with an equal share of the table."""
        table, indices = self.where.table.reshape(len(query), -1), self.where.indices
        keys = jnp.arange(table.shape[1] * PAGE_TOKENS, dtype=jnp.int32)[None]
        visible = visible_keys(indices, keys, spec.window) & (self.where.starts >= 0)[..., None]
        pages, heads = pages_spec(context.mesh), heads_spec(context.mesh, len(query))
        gather = on_shards(read, context.mesh, (pages, P(), P(pages[0]), P(pages[0])), heads)
        key, value = gather(self.cache.memory.pages, jnp.int32(self.number), table, visible.any(1))
        biases = bias_by_pair(bias, indices[..., None] - keys[:, None])
        weights = attention_weights(query, key, visible, spec.scale, biases, context.hook("scores"))
        return weighted_values(context.tap("weights", weights), value)
