"""What lies between the two products of a gated feed-forward layer."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float, Int

from jaxformers.kernels.activations import ACTIVATIONS
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls


@functools.partial(jax.jit, static_argnames=("groups", "activation", "implementation"))
def gate(
    x: Float[Array, "*rows both"],
    live: Int[Array, ""] | None = None,
    *,
    groups: int,
    activation: str,
    implementation: Implementation | None = None,
) -> Float[Array, "*rows inner"]:
    """The activation of the first half of each group, times its second half."""
    reference = functools.partial(gated_by, ACTIVATIONS[activation], groups=groups)
    native = functools.partial(calls.gate, live=live, groups=groups, activation=activation)
    return dispatch(implementation, reference, x, native=native if activation in calls.FUSED_ACTIVATIONS else None)


def gated_by(
    activation: Callable[[Array], Array], x: Float[Array, "*rows both"], groups: int
) -> Float[Array, "*rows inner"]:
    halves = x.reshape(*x.shape[:-1], groups, 2, x.shape[-1] // (2 * groups))
    activated, plain = (jax.lax.collapse(halves[..., half, :], x.ndim - 1) for half in (0, 1))
    return activation(activated) * plain
