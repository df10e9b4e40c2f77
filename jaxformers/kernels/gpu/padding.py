"""Growing arrays to whole tiles."""

import jax.numpy as jnp
from jaxtyping import Array


def pad_to(x: Array, *multiples: int, value: float = 0) -> Array:
    """`x`, with each of its last axes padded at the end to a multiple of the number given for it."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, widths, constant_values=jnp.asarray(value, x.dtype))
