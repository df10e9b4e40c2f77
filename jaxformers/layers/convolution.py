"""A convolution along each row, as a product of every token with its neighbours."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.layers.context import Context
from jaxformers.layers.linear import LayerNorm, Layout, Linear
from jaxformers.layers.specs import ConvolutionSpec, NormSpec
from jaxformers.layers.tokens import Hidden


class Convolution(nnx.Module):
    def __init__(self, width: int, spec: ConvolutionSpec, norm: NormSpec, dropout: float) -> None:
        layout = Layout(kernel=(spec.taps,))
        self.filters = Linear(width * spec.taps, width, sides=("outputs",), layout=layout, exact=True)
        self.norm = LayerNorm(width, norm)
        self.spec, self.dropout = spec, dropout

    def __call__(self, x: Hidden, rows: Int[Array, "batch length"], context: Context, residual: Hidden) -> Hidden:
        """Past the ends of a row there are zeros, whatever is packed beside it."""
        places, half = jnp.arange(x.shape[1], dtype=jnp.int32), self.spec.taps // 2

        def neighbours(distance: int) -> Array:
            theirs = rows.at[:, places + distance].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
            return jnp.where((theirs == rows)[..., None], x.at[:, places + distance].get(mode="clip"), 0)

        around = jnp.stack([neighbours(distance) for distance in range(-half, half + 1)], -1)
        y = context.dropout(self.filters(jax.lax.collapse(around, 2), context.at("filters")), self.dropout)
        return self.norm(ACTIVATIONS[self.spec.activation](y), context, residual=residual)
