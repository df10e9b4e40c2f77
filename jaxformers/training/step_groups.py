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


class StepGroup(NamedTuple):
    first_step: int
    size: int
    batches: Batch
    """Stacked, and filled up to the same number always, so that any size runs the same program."""


def step_groups(batches: Iterable[Numbered], pauses: Callable[[int], bool]) -> Iterator[list[Numbered]]:
    """Consecutive batches of one shape. A group ends where the run `pauses`, as it must at its last step."""
    group: list[Numbered] = []
    for step, batch in batches:
        if group and batch.packed.ids.shape != group[0][1].packed.ids.shape:
            yield group
            group = []
        group.append((step, batch))
        if step % _LONGEST == 0 or pauses(step):
            yield group
            group = []


def stack(group: list[Numbered]) -> StepGroup:
    batches = [group[index % len(group)][1] for index in range(_LONGEST)]
    return StepGroup(group[0][0], len(group), jax.tree.map(lambda *arrays: np.stack(arrays), *batches))


def over_group(update: Callable[..., tuple[Any, Any, Array]]) -> Callable[..., tuple[Any, Any, Array]]:
    def run(weights: Any, state: Any, frozen: Any, group: StepGroup, key: Array) -> tuple[Any, Any, Array]:
        def step(index: Array, carried: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
            weights, state, losses = carried
            batch = jax.tree.map(lambda array: array[index], group.batches)
            dropout_key = jax.random.fold_in(key, group.first_step + index)
            weights, state, loss = update(weights, state, frozen, batch, dropout_key)
            return weights, state, losses.at[index].set(loss)

        return jax.lax.fori_loop(0, group.size, step, (weights, state, jnp.zeros(_LONGEST, jnp.float32)))

    return run
