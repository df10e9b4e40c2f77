"""The pool of pages that holds generation's keys and values, and how a token finds its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxformers.kernels.attention_xla import move_nan_to_keys

PAGE_TOKENS = 16
# In int16, each key and value is scaled to this length. So no sum of products passes 32 bits.
_LENGTH = 32000


class Pages(NamedTuple):
    """A page holds consecutive tokens of one sequence, for every layer.

    The native kernel orders a layer's part of a page its own way. So that is read by the back end that wrote it.
    """

    stored: Shaped[Array, "pages layers tokens kv_heads 2 depth"]
    """Keys and values: floats, or int16 with scales."""
    scales: Float[Array, "pages layers tokens kv_heads 2"] | None


class PageMap(NamedTuple):
    table: Int[Array, " entries"]
    """The pages of each sequence in order, one sequence after another."""
    starts: Int[Array, "lines length"]
    """Where in the table each token's sequence starts; -1 for padding. A sequence's tokens lie together."""
    indices: Int[Array, "lines length"]
    """Each token's index in that sequence. It sees no later key."""


def write(
    pages: Pages,
    layer: Int[Array, ""],
    key: Float[Array, "lines length kv_heads depth"],
    value: Float[Array, "lines length kv_heads depth"],
    where: PageMap,
) -> Pages:
    new = jnp.stack(move_nan_to_keys(key, value), -2)
    page = where.table.at[where.starts + where.indices // PAGE_TOKENS].get(mode="clip")
    page, slot = jnp.where(where.starts < 0, len(pages.stored), page), where.indices % PAGE_TOKENS
    # With an index for each head, even one token's write is a scatter. A card would otherwise read the place first.
    place = (page[..., None], layer, slot[..., None], jnp.arange(key.shape[2], dtype=jnp.int32)[None, None])
    if pages.scales is None:
        return Pages(pages.stored.at[place].set(new, mode="drop"), None)
    scales = jnp.sqrt(jnp.square(new).sum(-1) + 1e-30) / _LENGTH
    rounded = jnp.round(new / scales[..., None]).astype(jnp.int16)
    return Pages(pages.stored.at[place].set(rounded, mode="drop"), pages.scales.at[place].set(scales, mode="drop"))


def read(
    pages: Pages, layer: Int[Array, ""], chosen: Int[Array, "lines count"], seen: Shaped[Array, "lines keys"]
) -> tuple[Float[Array, "lines keys kv_heads depth"], Float[Array, "lines keys kv_heads depth"]]:
    """The keys and values of the `chosen` pages. Those that are not `seen` may be anyone's, and come out as zeros."""
    found = pages.stored.at[chosen, layer].get(mode="clip")
    if pages.scales is not None:
        found = found.astype(jnp.float32) * pages.scales.at[chosen, layer].get(mode="clip")[..., None]
    found = jnp.where(seen[..., None, None, None], found.reshape(*seen.shape, *found.shape[3:]), 0)
    return found[..., 0, :], found[..., 1, :]
