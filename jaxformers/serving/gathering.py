"""Embedding the short requests that arrive together in one call.

A thread and a runner's call for each would cost a third of what MiniLM takes for a sentence.
"""

import asyncio
import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from jaxformers.batching.packing import tokens_per_batch
from jaxformers.runners.runner import Client, client_of, for_client
from jaxformers.serving.outcomes import Outcome, outcome_of
from jaxformers.serving.routes import Embedding, Post, Work

SHORT_BYTES = 2048
# So many bytes of bodies for each token of a batch make a call of a few batches at most.
_BYTES_A_TOKEN = 16


class Order(NamedTuple):
    route: Post
    answer: Callable[[], Any]
    work: Work
    size: int
    report: Callable[[Outcome], None]
    """For the event loop to call."""


class Gatherer:
    """While there are orders, one of the requests' threads works through them. A lone one waits for nobody."""

    def __init__(self, threads: Executor) -> None:
        self._threads, self._lock, self._is_working = threads, threading.Lock(), False
        self._orders: collections.deque[Order] = collections.deque()

    def add(self, order: Order, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            self._orders.append(order)
            was_working, self._is_working = self._is_working, True
        if not was_working:
            self._threads.submit(self._work, loop)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while orders := self._take():
            loop.call_soon_threadsafe(_report, _outcomes(orders))

    def _take(self) -> list[Order]:
        taken, room = [], _BYTES_A_TOKEN * tokens_per_batch()
        with self._lock:
            while self._orders and room > 0:
                taken.append(self._orders.popleft())
                room -= taken[-1].size
            self._is_working = bool(taken)
        return taken


def _report(outcomes: list[tuple[Order, Outcome]]) -> None:
    for order, outcome in outcomes:
        order.report(outcome)


def _outcomes(orders: list[Order]) -> list[tuple[Order, Outcome]]:
    """An order that fails here, for whatever reason, is answered alone. So an error reaches only whoever caused it."""
    alike: dict[tuple, list[tuple[int, Embedding]]] = collections.defaultdict(list)
    for place, order in enumerate(orders if len(orders) > 1 else ()):
        try:
            asked = order.answer()
        except BaseException:
            continue
        if isinstance(asked.inputs[0], str):
            kind = (order.work.model_name, client_of(asked.embedder).cuts_texts, *asked.options.items())
            alike[kind].append((place, asked))
    answers = [order.answer for order in orders]
    for group in alike.values():
        try:
            vectors, lengths = _embed([asked for _, asked in group])
        except BaseException:
            continue
        start = 0
        for place, asked in group:
            own = slice(start, start := start + len(asked.inputs))
            orders[place].work.tokens_read = sum(lengths[own])
            answers[place] = functools.partial(asked.reply, vectors[own])
    return [(order, outcome_of(order.route, answer)) for order, answer in zip(orders, answers, strict=True)]


def _embed(group: list[Embedding]) -> tuple[Any, list[int]]:
    """The vectors of all the texts, and how many tokens each has."""
    first = group[0]
    lengths: list[int] = []
    client = Client(on_read=lengths.extend, cuts_texts=client_of(first.embedder).cuts_texts, is_remote=True)
    texts = [text for asked in group for text in asked.inputs]
    return for_client(first.embedder, client).embed(texts, **first.options), lengths
