"""The logarithm of a sum of exponentials."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxformers.files.errors import check_integer
from jaxformers.kernels.backends import Implementation, check_implementation


def logsumexp(
    x: Float[ArrayLike, "..."], axis: int = -1, *, implementation: Implementation | None = None
) -> Float[Array, "..."]:
    """`log(sum(exp(x)))` along `axis`, without overflow, in float32 or wider.

    >>> round(float(jf.kernels.logsumexp(np.array([1000.0, 1000.0]))), 2)
    1000.69
    """
    check_implementation(implementation, "logsumexp", ("xla",))
    x = jnp.asarray(x)
    axis = check_integer("axis", axis, -x.ndim, x.ndim - 1)
    return _logsumexp(x if x.dtype == jnp.float64 else x.astype(jnp.float32), axis)


@functools.partial(jax.jit, static_argnames="axis")
def _logsumexp(x: Array, axis: int) -> Array:
    return jax.nn.logsumexp(x, axis=axis)
