"""The pool of pages as the layers of one traced step see it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from jaxformers.kernels.attention_xla import attention_weights, bias_by_pair, weighted_values
from jaxformers.kernels.backends import Implementation
from jaxformers.kernels.paged_attention import paged_attention, visible_keys
from jaxformers.kernels.pages import PAGE_TOKENS, PageMap, Pages, read
from jaxformers.layers.cache import LayerCache
from jaxformers.layers.context import Context
from jaxformers.layers.sharding import heads_spec, on_shards, pages_spec
from jaxformers.layers.specs import AttentionSpec


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class PagedCache:
    """Each layer replaces `pages` with what it has written. Under a mesh, each shard of "data" has its own pool."""

    pages: Pages
    implementation: Implementation | None = dataclasses.field(metadata={"static": True})
    is_short: bool = dataclasses.field(metadata={"static": True})
    """Whether sequences seldom pass a thousand tokens."""

    def layers(self, where: PageMap, source: PageMap | None = None) -> tuple["PagedLayer", ...]:
        return tuple(PagedLayer(self, number, where, source) for number in range(self.pages.stored.shape[1]))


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
        if not (context.is_hooked("scores") or context.is_hooked("weights")):
            is_short = self.cache.is_short
            return self._run(context, heads, parts, bias, scale=spec.scale, window=spec.window, is_short=is_short)
        self._run(context, heads, (None, *parts[1:]))
        return self._spelled_out(spec, parts[0], bias, context)

    def _run(self, context: Context, heads: P, parts: tuple, bias: Array | None = None, **options: Any) -> Any:
        kernel = functools.partial(paged_attention, **options, implementation=self.cache.implementation)
        pages = pages_spec(context.mesh)
        specs = (pages, P(), heads, heads, heads, P(pages[0]), P(heads[2]))
        run = on_shards(kernel, context.mesh, specs, (heads, pages))
        out, self.cache.pages = run(self.cache.pages, jnp.int32(self.number), *parts, self.where, bias)
        return out

    def _spelled_out(self, spec: AttentionSpec, query: Array, bias: Array | None, context: Context) -> Array:
        """For hooks on the scores or weights. Each line is then one sequence, with an equal share of the table."""
        table, indices = self.where.table.reshape(len(query), -1), self.where.indices
        keys = jnp.arange(table.shape[1] * PAGE_TOKENS, dtype=jnp.int32)[None]
        visible = visible_keys(indices, keys, spec.window) & (self.where.starts >= 0)[..., None]
        pages, heads = pages_spec(context.mesh), heads_spec(context.mesh, len(query))
        gather = on_shards(read, context.mesh, (pages, P(), P(pages[0]), P(pages[0])), heads)
        key, value = gather(self.cache.pages, jnp.int32(self.number), table, visible.any(1))
        biases = bias_by_pair(bias, indices[..., None] - keys[:, None])
        weights = attention_weights(query, key, visible, spec.scale, biases, context.hook("scores"))
        return weighted_values(context.tap("weights", weights), value)
