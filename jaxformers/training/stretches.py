"""Several steps in one call.

On a CPU, XLA takes a call's scratch memory afresh from the system, and touching hundreds of new megabytes costs a
third as much as the step itself. On an accelerator, the host has fewer calls to keep up with.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformers.training.batches import Batch

_LONGEST = 8
Numbered = tuple[int, Batch]


class Stretch(NamedTuple):
    first_step: int
    size: int
    batches: Batch
    """Stacked, and filled up to the same number always, so that any size runs the same program."""


def stretches(batches: Iterable[Numbered], pauses: Callable[[int], bool]) -> Iterator[list[Numbered]]:
    """Consecutive batches of one shape. A stretch ends where the run `pauses`, as it must at its last step."""
    stretch: list[Numbered] = []
    for step, batch in batches:
        if stretch and batch.packed.ids.shape != stretch[0][1].packed.ids.shape:
            yield stretch
            stretch = []
        stretch.append((step, batch))
        if step % _LONGEST == 0 or pauses(step):
            yield stretch
            stretch = []


def stack(stretch: list[Numbered]) -> Stretch:
    batches = [stretch[index % len(stretch)][1] for index in range(_LONGEST)]
    return Stretch(stretch[0][0], len(stretch), jax.tree.map(lambda *arrays: np.stack(arrays), *batches))


def over_stretch(update: Callable[..., tuple[Any, Any, Array]]) -> Callable[..., tuple[Any, Any, Array]]:
    def run(weights: Any, state: Any, frozen: Any, stretch: Stretch, key: Array) -> tuple[Any, Any, Array]:
        def step(index: Array, carried: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
            weights, state, losses = carried
            batch = jax.tree.map(lambda array: array[index], stretch.batches)
            dropout_key = jax.random.fold_in(key, stretch.first_step + index)
            weights, state, loss = update(weights, state, frozen, batch, dropout_key)
            return weights, state, losses.at[index].set(loss)

        return jax.lax.fori_loop(0, stretch.size, step, (weights, state, jnp.zeros(_LONGEST, jnp.float32)))

    return run
