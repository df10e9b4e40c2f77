"""The gated delta rule, on the fastest back end. `delta_rule_xla.py` defines its result."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxformers.kernels import delta_rule_xla
from jaxformers.kernels.backends import Implementation, dispatch
from jaxformers.kernels.cpu import calls
from jaxformers.kernels.delta_rule_xla import CONTINUES, EMPTY, PADDING, DeltaInputs, DeltaWeights, Moves

Results = Float[Array, "lines length kv_heads values"]


@functools.partial(jax.jit, static_argnames=("epsilon", "implementation"))
def delta_rule(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    indices: Int[Array, "lines length"],
    state: Float[Array, "lines kv_heads size"] | None = None,
    *,
    epsilon: float,
    implementation: Implementation | None = None,
) -> tuple[Results, Float[Array, "lines kv_heads size"] | None]:
    """For padded or packed lines. A token of index 0 starts from nothing, and one of -1 is padding, which gives zeros.

    With a `state`, a line holds one row, which goes on from it. The state after the line is then returned too.
    """
    reference, native = (functools.partial(one, epsilon=epsilon) for one in (delta_rule_xla.by_lines, _native))
    return dispatch(implementation, reference, inputs, weights, indices, state, native=native)


@functools.partial(jax.jit, static_argnames=("epsilon", "implementation"))
def delta_rule_in_slots(
    states: Float[Array, "slots layers kv_heads size"],
    layer: Int[Array, ""],
    inputs: DeltaInputs,
    weights: DeltaWeights,
    moves: Moves,
    *,
    epsilon: float,
    implementation: Implementation | None = None,
) -> tuple[Results, Float[Array, "slots layers kv_heads size"]]:
    """For a step of generation, in which each sequence's tokens lie together."""
    reference, native = (functools.partial(one, epsilon=epsilon) for one in (delta_rule_xla.in_slots, calls.delta_rule))
    return dispatch(implementation, reference, states, layer, inputs, weights, moves, native=native)


def _native(
    inputs: DeltaInputs, weights: DeltaWeights, indices: Array, state: Array | None, *, epsilon: float
) -> tuple[Array, Array | None]:
    """Each line's state is a slot."""
    is_real = indices >= 0
    reads, writes = jnp.where(indices == 0, EMPTY, jnp.where(is_real, CONTINUES, PADDING)), jnp.full_like(indices, -1)
    if state is None:
        slots = jnp.zeros((0, 1, inputs.qkv.shape[2], weights.state_size), jnp.float32)
    else:
        line, ranks = jnp.arange(len(indices), dtype=jnp.int32)[:, None], jnp.cumsum(is_real, 1, jnp.int32)
        reads = jnp.where((ranks == 1) & (indices > 0), line, reads)
        slots, writes = state[:, None], jnp.where(is_real & (ranks == ranks[:, -1:]), line, -1)
    moves = Moves(reads.astype(jnp.int32), writes)
    out, slots = calls.delta_rule(slots, jnp.int32(0), inputs, weights, moves, epsilon=epsilon)
    return out, None if state is None else slots[:, 0]
