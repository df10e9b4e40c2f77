"""What disentangled attention adds to the scores: each token against the vector of its distance from the other."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxformers.kernels.attention_xla import Keys, PairBias, Queries, Weights, products
from jaxformers.kernels.positions import signed_buckets
from jaxformers.layers.context import Context
from jaxformers.layers.linear import Embedding, LayerNorm
from jaxformers.layers.specs import DistanceSpec
from jaxformers.layers.tokens import Size


class DistanceTable(nnx.Module):
    """All the blocks share it."""

    def __init__(self, width: int, spec: DistanceSpec) -> None:
        self.table = Embedding(2 * spec.span, width)
        self.norm = None if spec.norm is None else LayerNorm(width, spec.norm)
        self.spec = spec

    def __call__(self, length: Size, context: Context) -> Float[Array, "1 distances width"]:
        """The rows that a line of that length can reach."""
        rows, context = _rows_by_distance(self.spec, length), context.with_live(None)
        vectors = self.table(jnp.arange(rows[0], rows[-1] + 1, dtype=jnp.int32)[None], context)
        return vectors if self.norm is None else self.norm(vectors, context)


def distance_scores(spec: DistanceSpec, length: Size, queries: Queries, keys: Keys, scale: float) -> PairBias:
    """`queries` and `keys` are what a block makes of the table's rows."""
    rows = _rows_by_distance(spec, length)
    reach = len(rows) // 2

    def scores(query: Queries, key: Keys, distances: Int[Array, "batch queries keys"]) -> Weights:
        def against(tokens: Array, vectors: Array, distances: Array) -> Array:
            by_row = products(tokens, jnp.broadcast_to(vectors, (tokens.shape[0], *vectors.shape[1:])), scale, None)
            own = jnp.asarray(rows - rows[0])[jnp.clip(distances, -reach, reach) + reach]
            return jnp.take_along_axis(by_row, own[:, None], -1, mode="promise_in_bounds")

        terms = [against(query, keys, distances)] if spec.from_queries else []
        if spec.from_keys:
            terms.append(against(key, queries, distances.swapaxes(1, 2)).swapaxes(2, 3))
        return sum(terms[1:], terms[0])

    return scores


def _rows_by_distance(spec: DistanceSpec, length: Size) -> Int[np.ndarray, " distances"]:
    """For each distance of a query after its key, up to the length or to where all share the table's last row."""
    furthest = 2 * spec.reach if spec.reach else spec.span
    reach = min(length - 1, furthest) if isinstance(length, int) else furthest
    distances = np.arange(-reach, reach + 1)
    buckets = distances if spec.reach is None else signed_buckets(distances, spec.span, spec.reach)
    return np.clip(buckets + spec.span, 0, 2 * spec.span - 1).astype(np.int32)
