"""Packing the rows of calls that several threads make at once into shared batches.

No thread is kept for this. A caller who finds the model idle runs at once, and those who arrive meanwhile form a
queue. The first of them then runs the rows of all.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable

import numpy as np

from jaxformers.batching.calls import current_call
from jaxformers.batching.packing import tokens_per_batch
from jaxformers.batching.rows import Rows, joined

Results = list[np.ndarray]

# A turn of more batches than this would pack no tighter, and would keep the next callers waiting.
_BATCHES_A_TURN = 4


class _Caller:
    def __init__(self, kind: Hashable, rows: Rows) -> None:
        self.kind, self.rows, self.call = kind, rows, current_call()
        self.results: Results | None = None
        self.is_taken = False
        """Whether some turn has taken it from the queue."""
        self.woken = threading.Lock()
        self.woken.acquire()


class SharedBatches:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[_Caller] = collections.deque()
        self._leader: _Caller | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy of a runner has a queue of its own."""
        return SharedBatches, ()

    @staticmethod
    def would_gain(rows: Rows) -> bool:
        """A larger call fills its own batches, and runs beside the turns rather than holding them up."""
        return 0 < len(rows.ids) <= _BATCHES_A_TURN * tokens_per_batch()

    def run(self, program: functools.partial, rows: Rows, run: Callable[[Rows], Results]) -> Results:
        """`run(rows)`, perhaps together with the rows of other calls of the same `program`."""
        own = _Caller((program.func, *program.keywords.items(), rows.types is None), rows)
        turn: list[_Caller] = []
        try:
            with self._lock:
                self._queue.append(own)
                leads = self._leader is None
                if leads:
                    self._leader = own
            if not leads:
                own.woken.acquire()
            if self._leader is own:
                self._take_turn(own, turn)
                _run_together(turn, run)
        finally:
            self._leave(own, turn)
        if own.call is not None:
            own.call.check()
        return run(rows) if own.results is None else own.results

    def _take_turn(self, leader: _Caller, turn: list[_Caller]) -> None:
        batch = tokens_per_batch()
        with self._lock:
            alike = [caller for caller in self._queue if caller.kind == leader.kind]
            # What would spill over into a small batch waits for the next turn, which it helps to fill.
            whole_batches = sum(len(caller.rows.ids) for caller in alike) // batch
            room = max(min(max(whole_batches, 1), _BATCHES_A_TURN) * batch, len(leader.rows.ids))
            for caller in alike:
                if len(caller.rows.ids) <= room:
                    room -= len(caller.rows.ids)
                    caller.is_taken = True
                    turn.append(caller)
            self._queue = collections.deque(caller for caller in self._queue if not caller.is_taken)

    def _leave(self, own: _Caller, turn: list[_Caller]) -> None:
        """Also after Ctrl-C, which must leave nobody waiting."""
        with self._lock:
            if not own.is_taken and own in self._queue:
                self._queue.remove(own)
            if self._leader is own:
                self._leader = self._queue[0] if self._queue else None
                if self._leader is not None:
                    self._leader.woken.release()
        for caller in turn:
            if caller is not own:
                caller.woken.release()


def _run_together(turn: list[_Caller], run: Callable[[Rows], Results]) -> None:
    """Whoever is left without results runs alone, so an error reaches only the caller whose rows cause it."""
    wanted = [caller for caller in turn if caller.call is None or not caller.call.is_cancelled]
    if not wanted:
        return
    try:
        results = run(joined([caller.rows for caller in wanted]))
    except Exception:
        return
    start = 0
    for caller in wanted:
        caller.results = results[start : start + len(caller.rows.lengths)]
        start += len(caller.results)
