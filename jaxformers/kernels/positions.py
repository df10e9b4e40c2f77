"""Ways to tell a model where its tokens stand that need no table of positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def sinusoids(positions: Int[Array, "batch length"], width: int) -> Float[Array, "batch length width"]:
    """All sines, then all cosines. Computed, since weight decay would wear a stored table away."""
    rates = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = positions[..., None].astype(jnp.float32) * rates[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles[..., : width // 2])], -1)


def distance_buckets(count: int, reach: int, causal: bool) -> Int[np.ndarray, " distances"]:
    """T5's bucket for each distance of a query after its key, from `-reach` to `reach`.

    Each direction that is seen has an equal share of the buckets. Half of a share hold one distance each, and the
    rest widen geometrically.
    """
    distances = np.arange(-reach, reach + 1)
    sizes, share = np.abs(distances), count if causal else count // 2
    exact = share // 2
    widening = np.log2(np.maximum(sizes, 1) / exact) / np.log2(reach / exact) * (share - exact)
    buckets = np.where(sizes < exact, sizes, np.minimum(exact + widening.astype(int), share - 1))
    return (buckets if causal else buckets + share * (distances < 0)).astype(np.int32)
