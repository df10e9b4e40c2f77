"""Ways to tell a model where its tokens stand that need no table of positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def sinusoids(positions: Int[Array, "batch length"], width: int, steps: float) -> Float[Array, "batch length width"]:
    """All sines, then all cosines. Computed, since weight decay would wear a stored table away."""
    rates = (10000.0 ** (-np.arange((width + 1) // 2) / steps)).astype(np.float32)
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


def signed_buckets(distances: Int[np.ndarray, " distances"], count: int, reach: int) -> Int[np.ndarray, " distances"]:
    """DeBERTa's. Half of each direction's `count` hold one distance each, and the rest widen up to `reach`."""
    sizes, exact = np.abs(distances), count // 2
    # In float32 and in this order, so that a distance at the edge of a bucket falls as it does in transformers.
    widening = np.log(np.maximum(sizes, exact).astype(np.float32) / exact) / np.log(np.float32((reach - 1) / exact))
    return np.where(sizes <= exact, sizes, np.ceil(widening * (exact - 1)).astype(int) + exact) * np.sign(distances)
