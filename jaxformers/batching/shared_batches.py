"""Packing the rows of calls that several threads make at once into shared batches."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import numpy as np

from jaxformers.batching.packing import tokens_per_batch
from jaxformers.batching.rows import Rows, joined
from jaxformers.batching.sharing import Cancelled, Turns

Results = list[np.ndarray]

# A step of more batches than this would pack no tighter, and would keep the next callers waiting.
_BATCHES_A_STEP = 4


@dataclasses.dataclass(eq=False)
class _Order:
    kind: Hashable
    rows: Rows
    run: Callable[[Rows], Results]
    is_cancelled: Callable[[], bool]
    results: Results | None = None
    was_tried: bool = False


class SharedBatches:
    def __init__(self) -> None:
        self._turns = Turns()
        self._queue: list[_Order] = []

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy of a runner has callers of its own."""
        return SharedBatches, ()

    @staticmethod
    def would_gain(rows: Rows) -> bool:
        """A larger call fills its own batches, and runs beside the steps rather than holding them up."""
        return 0 < len(rows.ids) <= _BATCHES_A_STEP * tokens_per_batch()

    def run(
        self, program: functools.partial, rows: Rows, run: Callable[[Rows], Results], is_cancelled: Callable[[], bool]
    ) -> Results:
        """`run(rows)`, perhaps together with the rows of other calls of the same `program`."""
        order = _Order((program.func, *program.keywords.items(), rows.types is None), rows, run, is_cancelled)
        self._queue.append(order)
        try:
            self._turns.take(self._step, until=lambda: order.was_tried or is_cancelled())
        finally:
            self._queue.remove(order)
        if is_cancelled():
            raise Cancelled
        # After a batch that failed, each runs alone, so that an error reaches only the caller whose rows cause it.
        return run(rows) if order.results is None else order.results

    def _step(self) -> None:
        waiting = [order for order in self._queue[:] if not (order.was_tried or order.is_cancelled())]
        if not waiting:
            return
        alike, batch = [order for order in waiting if order.kind == waiting[0].kind], tokens_per_batch()
        # What would spill over into a small batch waits for the next step, which it helps to fill.
        whole_batches = sum(len(order.rows.ids) for order in alike) // batch
        room = max(min(max(whole_batches, 1), _BATCHES_A_STEP) * batch, len(alike[0].rows.ids))
        taken = []
        for order in alike:
            if len(order.rows.ids) <= room:
                room -= len(order.rows.ids)
                taken.append(order)
        try:
            results = iter(taken[0].run(joined([order.rows for order in taken])))
            for order in taken:
                order.results = [next(results) for _ in order.rows.lengths]
        except Exception:
            pass
        for order in taken:
            order.was_tried = True
