"""Finding stop strings inside the compiled loop, with an automaton over the bytes that tokens spell."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

STOPPED = 1
"""The automaton's state once a stop string has appeared. It starts in state 0."""


class Spellings(NamedTuple):
    """Token `i` spells `text[bounds[i] : bounds[i + 1]]`."""

    text: UInt8[Array, " bytes"]
    bounds: Int[Array, " vocab+1"]

    @classmethod
    def of(cls, tokens: Sequence[bytes]) -> "Spellings":
        bounds = np.cumsum([0, *map(len, tokens)], dtype=np.int32)
        return cls(jnp.asarray(np.frombuffer(b"".join(tokens), np.uint8)), jnp.asarray(bounds))


def next_stop_states(
    transitions: Int[Array, "states 256"],
    spellings: Spellings,
    states: Int[Array, "*shape"],
    tokens: Int[Array, "*shape"],
) -> Int[Array, "*shape"]:
    text, bounds = spellings
    starts, ends = bounds[tokens], bounds[tokens + 1]

    def read_byte(offset: Array, states: Array) -> Array:
        byte = text.at[starts + offset].get(mode="clip").astype(jnp.int32)
        return jnp.where(starts + offset < ends, transitions[states, byte].astype(jnp.int32), states)

    return jax.lax.fori_loop(0, (ends - starts).max(), read_byte, states)


def stop_transitions(strings: Sequence[str]) -> Int[np.ndarray, "states 256"]:
    """Aho-Corasick: a state is the longest end of the text that begins some stop string. Zeros never stop."""
    if not strings:
        return np.zeros((0, 256), np.int16)
    stops = tuple(string.encode() for string in strings)
    prefixes = sorted({stop[:end] for stop in stops for end in range(len(stop) + 1)}, key=len)
    state = {
        prefix: STOPPED if prefix.endswith(stops) else index + bool(index) for index, prefix in enumerate(prefixes)
    }
    # Rounding the size up lets other stop strings reuse the compiled loop.
    table = np.zeros((max(128, 2 ** len(prefixes).bit_length()), 256), np.int16)
    table[STOPPED] = STOPPED
    for prefix in prefixes:
        if state[prefix] == STOPPED:
            continue
        if prefix:
            shorter = next(prefix[cut:] for cut in range(1, len(prefix) + 1) if prefix[cut:] in state)
            table[state[prefix]] = table[state[shorter]]
        for stop in stops:
            if stop.startswith(prefix):
                table[state[prefix], stop[len(prefix)]] = state[stop[: len(prefix) + 1]]
    return table
