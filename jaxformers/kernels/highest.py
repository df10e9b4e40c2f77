"""The highest few of a vocabulary's scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 128


def highest(
    scores: Float[Array, "rows vocab"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """What `jax.lax.top_k` gives, ties included. On a CPU that reads scores one at a time, and a maximum does not.

    The highest scores lie in the blocks with the highest maxima, so only those blocks are searched.
    """
    rows, vocab = scores.shape
    if vocab <= count * _BLOCK:
        return jax.lax.top_k(scores, count)
    blocks = jnp.pad(scores, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, _BLOCK)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(-1), count)[1])
    searched = jnp.take_along_axis(blocks, chosen[..., None], 1, mode="clip")
    best, places = jax.lax.top_k(searched.reshape(rows, -1), count)
    return best, jnp.take_along_axis(chosen, places // _BLOCK, 1, mode="clip") * _BLOCK + places % _BLOCK
