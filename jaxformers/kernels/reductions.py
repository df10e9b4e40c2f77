"""The logarithm of a sum of exponentials."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxformers.errors import check_integer
from jaxformers.kernels.backends import Implementation, check_implementation, dispatch
from jaxformers.kernels.gpu.cards import PallasKernel


def logsumexp(
    x: Float[ArrayLike, "..."], axis: int = -1, *, implementation: Implementation | None = None
) -> Float[Array, "..."]:
    """`log(sum(exp(x)))` along `axis`, without overflow, in float32 or wider.

    >>> round(float(jf.kernels.logsumexp(np.array([1000.0, 1000.0]))), 2)
    1000.69
    """
    check_implementation(implementation, "logsumexp", ("xla", "pallas"))
    x = jnp.asarray(x)
    axis = check_integer("axis", axis, -x.ndim, x.ndim - 1)
    return _logsumexp(x if x.dtype == jnp.float64 else x.astype(jnp.float32), axis, implementation)


@functools.partial(jax.jit, static_argnames=("axis", "implementation"))
def _logsumexp(x: Array, axis: int, implementation: Implementation | None) -> Array:
    pallas = PallasKernel("logsumexp", {"axis": axis}, pays=x.dtype.itemsize <= 4)
    return dispatch(implementation, functools.partial(jax.nn.logsumexp, axis=axis), x, pallas=pallas)
