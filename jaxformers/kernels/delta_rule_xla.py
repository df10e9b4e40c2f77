"""The gated delta rule in plain XLA operations: the reference, and what derivatives, exports and accelerators run.

Each head has a matrix `S`. A token decays it, moves what it holds for the token's key towards the token's value, and
reads it with the token's query:

    S = decay * S;  S += outer(key, strength * (value - key @ S));  result = query @ S

Queries, keys and values first pass a short causal convolution. The result is normalised, and gated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

CHUNK = 64
EMPTY, CONTINUES, PADDING = -1, -2, -3
_FULL = jax.lax.Precision.HIGHEST
_UNIT_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """A key head serves `group` heads."""

    qkv: Float[Array, "lines length kv_heads channels"]
    """Its query, its key, and each head's value."""
    gate: Float[Array, "lines length kv_heads values"]
    rates: Float[Array, "lines length kv_heads two_groups"]
    """The logits of each head's strength, and then of each head's decay."""


class DeltaWeights(NamedTuple):
    filters: Float[Array, "kv_heads channels taps"]
    log_decay: Float[Array, "kv_heads group"]
    decay_bias: Float[Array, "kv_heads group"]
    scale: Float[Array, " value_depth"]

    @property
    def matrices(self) -> tuple[int, int, int]:
        """The shape of a key head's states: group, key depth and value depth."""
        group, depth = self.log_decay.shape[1], len(self.scale)
        return group, (self.filters.shape[1] - group * depth) // 2, depth

    @property
    def state_size(self) -> int:
        """Those matrices, and then the convolution's last inputs, oldest first."""
        return int(np.prod(self.matrices)) + self.filters.shape[1] * (self.filters.shape[2] - 1)


class Moves(NamedTuple):
    """Where in a pool of slots a step's states come from and go. No slot is written while another sequence reads it."""

    reads: Int[Array, "lines length"]
    """At a sequence's first token its slot, or EMPTY. At its others CONTINUES. Else PADDING."""
    writes: Int[Array, "lines length"]
    """The slot that gets the state after a token, or -1. A sequence's last token has one."""


class _Tokens(NamedTuple):
    query: Float[Array, "lines length kv_heads key_depth"]
    key: Float[Array, "lines length kv_heads key_depth"]
    value: Float[Array, "lines length kv_heads group value_depth"]
    strength: Float[Array, "lines length kv_heads group"]
    log_decay: Float[Array, "lines length kv_heads group"]


def by_lines(
    inputs: DeltaInputs, weights: DeltaWeights, indices: Array, state: Array | None, *, epsilon: float
) -> tuple[Array, Array | None]:
    (lines, length, kv_heads, _), is_real = inputs.qkv.shape, indices >= 0
    given = jnp.zeros((lines, kv_heads, weights.state_size), jnp.float32) if state is None else state
    matrices, history = _unpacked(given, weights)
    places = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (lines, length))

    # The convolution passes over padding, and begins anew with each row.
    kept, ranks = history.shape[1], jnp.cumsum(is_real, 1, jnp.int32)
    in_turn = jnp.concatenate([history, jnp.zeros_like(inputs.qkv)], 1)
    line = jnp.arange(lines, dtype=jnp.int32)[:, None]
    in_turn = in_turn.at[line, jnp.where(is_real, kept + ranks - 1, kept + length)].set(inputs.qkv, mode="drop")
    windows = [_only(indices >= kept - tap, in_turn[line, ranks - 1 + tap]) for tap in range(kept + 1)]
    tokens = _prepared(windows, inputs.rates, weights)

    # A zero times NaN would carry one row's fault to those beside it. So it is taken out, and put back after.
    is_finite = jnp.stack([jnp.isfinite(jax.lax.collapse(one, 2)).all(2) for one in tokens]).all(0)
    last_fault, start = (jax.lax.cummax(jnp.where(at, places, -1), 1) for at in (is_real & ~is_finite, indices == 0))
    is_spoilt = last_fault >= jnp.maximum(start, 0)
    tokens = _Tokens._make(_only(is_real & is_finite, one) for one in tokens)

    size = min(CHUNK, length) if isinstance(length, int) else CHUNK
    chunks = (
        jnp.arange((length + size - 1) // size, dtype=jnp.int32)[:, None] * size + np.arange(size, dtype=np.int32)[None]
    )

    def in_chunks(x: Array) -> Array:
        return x.at[:, chunks].get(mode="fill", fill_value=False if x.dtype == bool else 0).swapaxes(0, 1)

    advance = jax.checkpoint(lambda matrices, chunk: _advance(matrices, *chunk))
    matrices, results = jax.lax.scan(advance, matrices, jax.tree.map(in_chunks, (tokens, indices == 0)))
    results = jax.lax.collapse(results.swapaxes(0, 1), 1, 3)[:, places[0]]
    out = _finished(jnp.where(is_spoilt[..., None, None, None], jnp.nan, results), inputs.gate, weights, epsilon)
    if state is None:
        return _only(is_real, out), None
    history = in_turn[line, ranks[:, -1:] + np.arange(kept, dtype=np.int32)[None]]
    return _only(is_real, out), jnp.where(is_spoilt[:, -1, None, None], jnp.nan, _packed(matrices, history))


def in_slots(
    states: Array, layer: Array, inputs: DeltaInputs, weights: DeltaWeights, moves: Moves, *, epsilon: float
) -> tuple[Array, Array]:
    """In runs of one sequence's tokens, up to a chunk or a write. Each run reads a slot, and writes one."""
    qkv, gate, rates = (jax.lax.collapse(one, 0, 2) for one in inputs)
    reads, writes, count = moves.reads.ravel(), moves.writes.ravel(), moves.reads.size
    places = jnp.arange(count, dtype=jnp.int32)
    # Until its next write, a sequence keeps its state in that write's slot.
    next_write = jax.lax.cummin(jnp.where(writes >= 0, places, count - 1), reverse=True)
    targets = writes[next_write]
    sources = jnp.where(reads == CONTINUES, jnp.roll(targets, 1), reads)
    is_first = (reads != PADDING) & ((reads != CONTINUES) | (jnp.roll(writes, 1) >= 0))
    rank = places - jax.lax.cummax(jnp.where(is_first, places, 0))
    is_alone = (reads >= EMPTY) & (writes >= 0)

    def take_runs(carried: tuple[Array, Array], begins_run: Array, size: int, at_once: int) -> tuple[Array, Array]:
        (firsts,) = jnp.nonzero(begins_run, size=count + at_once, fill_value=count)

        def take_some(turn: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            out, states = carried
            first = jax.lax.dynamic_slice_in_dim(firsts, turn * at_once, at_once).astype(jnp.int32)
            members = first[:, None] + places[None, :size]
            is_member = members <= next_write[first][:, None]
            source, target = sources[first], jnp.where(first < count, targets[first], len(states))
            # Without the barrier, XLA may read the slot as it writes, which takes a copy of the whole pool.
            state, states = jax.lax.optimization_barrier((states[source, layer], states))
            matrices, history = _unpacked(_only(source >= 0, state), weights)
            kept, in_turn = history.shape[1], jnp.concatenate([history, qkv[members]], 1)
            tokens = _prepared([in_turn[:, tap : tap + size] for tap in range(kept + 1)], rates[members], weights)
            tokens = _Tokens._make(_only(is_member, one) for one in tokens)
            matrices, results = _advance(matrices, tokens, jnp.zeros_like(is_member))
            last = is_member.sum(1, jnp.int32)[:, None] + np.arange(kept, dtype=np.int32)[None]
            history = in_turn[jnp.arange(at_once, dtype=jnp.int32)[:, None], last]
            results = _finished(results, gate[members], weights, epsilon)
            out = out.at[jnp.where(is_member, members, count)].set(results, mode="drop")
            return out, states.at[target, layer].set(_packed(matrices, history), mode="drop")

        return jax.lax.fori_loop(0, -(-begins_run.sum(dtype=jnp.int32) // at_once), take_some, carried)

    carried = take_runs((jnp.zeros_like(gate), states), is_alone, 1, min(count, 16))
    if count > 1:
        size = min(count, CHUNK)
        carried = take_runs(carried, (reads != PADDING) & ~is_alone & (rank % size == 0), size, 1)
    return carried[0].reshape(inputs.gate.shape), carried[1]


def _only(where: Bool[Array, "*first"], x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(where.reshape(where.shape + (1,) * (x.ndim - where.ndim)), x, 0)


def _unpacked(state: Array, weights: DeltaWeights) -> tuple[Array, Array]:
    """[lines, kv_heads, group, key_depth, value_depth], and [lines, taps - 1, kv_heads, channels]."""
    (_, channels, taps), size = weights.filters.shape, int(np.prod(weights.matrices))
    history = state[..., size:].reshape(*state.shape[:2], taps - 1, channels)
    return state[..., :size].reshape(*state.shape[:2], *weights.matrices), history.swapaxes(1, 2)


def _packed(matrices: Array, history: Array) -> Array:
    return jnp.concatenate([jax.lax.collapse(matrices, 2), jax.lax.collapse(history.swapaxes(1, 2), 2)], 2)


def _prepared(windows: list[Array], rates: Array, weights: DeltaWeights) -> _Tokens:
    """`windows` are the convolution's inputs for each tap, oldest first."""

    def unit(x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _UNIT_EPSILON)

    group, depth, value_depth = weights.matrices
    mixed = jax.nn.silu(sum(x * weights.filters[None, None, :, :, tap] for tap, x in enumerate(windows)))
    query, key, value = jnp.split(mixed, (depth, 2 * depth), -1)
    speed = jax.nn.softplus(rates[..., group:] + weights.decay_bias[None, None])
    log_decay = -jnp.exp(weights.log_decay)[None, None] * speed
    value = value.reshape(*value.shape[:3], group, value_depth)
    return _Tokens(unit(query) * depth**-0.5, unit(key), value, jax.nn.sigmoid(rates[..., :group]), log_decay)


def _advance(matrices: Array, tokens: _Tokens, is_first: Bool[Array, "lines length"]) -> tuple[Array, Array]:
    """The rule for a chunk of tokens at once (Yang et al., 2024). A row that begins within it starts from zero."""

    def product(subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(subscripts, left, right, precision=_FULL)

    query, key, size = tokens.query, tokens.key, is_first.shape[1]
    value, strength, log_decay = (jnp.moveaxis(one, 1, 3) for one in tokens[2:])  # To [lines, kv_heads, group, length].
    rows, decayed = jnp.cumsum(is_first, 1, jnp.int32)[:, None, None], jnp.cumsum(log_decay, -1)
    is_seen = (rows[..., :, None] == rows[..., None, :]) & np.tri(size, dtype=bool)[None, None, None]
    # What is left at each token of what an earlier one wrote, and of the matrices that were given.
    left = jnp.exp(jnp.where(is_seen, decayed[..., :, None] - decayed[..., None, :], -jnp.inf))
    carried = jnp.where(rows == 0, jnp.exp(decayed), 0)[..., None]

    overlaps = product("bihk,bjhk->bhij", key, key)[:, :, None] * left * strength[..., None]
    errors = strength[..., None] * (value - carried * product("bihk,bhgkv->bhgiv", key, matrices))
    written = product("bhgij,bhgjv->bhgiv", _unit_inverse(overlaps), errors)
    scores = product("bihk,bjhk->bhij", query, key)[:, :, None] * left
    results = carried * product("bihk,bhgkv->bhgiv", query, matrices) + product("bhgij,bhgjv->bhgiv", scores, written)
    matrices = carried[..., -1:, :] * matrices + product("bjhk,bhgjv->bhgkv", key, written * left[..., -1, :, None])
    return matrices, jnp.moveaxis(results, 3, 1)


def _unit_inverse(lower: Float[Array, "*lines size size"]) -> Float[Array, "*lines size size"]:
    """The inverse of the identity plus what lies below the diagonal. Blocks on the diagonal double until one is all."""
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))
    inverse = jnp.broadcast_to(np.eye(size, dtype=np.float32), lower.shape)
    for level in range((size - 1).bit_length()):
        joins = (rows >> level == (columns >> level) + 1) & (rows >> level + 1 == columns >> level + 1)
        corner = jnp.where(np.broadcast_to(joins, (1,) * (lower.ndim - 2) + joins.shape), lower, 0)
        inverse -= jnp.matmul(jnp.matmul(inverse, corner, precision=_FULL), inverse, precision=_FULL)
    return inverse


def _finished(results: Array, gate: Array, weights: DeltaWeights, epsilon: float) -> Array:
    normed = results * jax.lax.rsqrt(jnp.square(results).mean(-1, keepdims=True) + epsilon)
    return (normed * jnp.broadcast_to(weights.scale, normed.shape)).reshape(gate.shape) * jax.nn.silu(gate)
