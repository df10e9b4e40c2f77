"""Drafts from a smaller model, which runs in an engine of its own."""

import array
import contextlib
import dataclasses
import itertools
import weakref

import jax

from jaxformers.decoding.engine import Engine
from jaxformers.decoding.requests import Job, Sequence
from jaxformers.decoding.scheduler import Chunk
from jaxformers.models.model import Model


class Assistant:
    """Each draft is a new request. Shared prefixes spare it all but the text's last page."""

    def __init__(self, engine: Engine, model: Model, main: Model) -> None:
        """`engine` runs `model`."""
        self.engine, self._window, self._vocab = engine, model.config.max_length, main.config.vocab_size
        # A step of decoding lasts as long as reading the weights does.
        self.step_cost = _bytes(model) / _bytes(main)

    def cost(self, count: int) -> float:
        """Reading the text's last page again takes about two steps more."""
        return (count + 2) * self.step_cost

    def guess(self, wanted: dict[Chunk, int]) -> dict[Chunk, tuple[int, ...]]:
        longest = min(self._window, self.engine.kept_tokens // max(len(wanted), 1))
        jobs = {chunk: _job(chunk, count) for chunk, count in wanted.items() if chunk.end + count <= longest}
        with contextlib.ExitStack() as stack:
            for wait in [stack.enter_context(self.engine.running(job)) for job in jobs.values()]:
                wait(lambda: False)
        drafts = {}
        for chunk, job in jobs.items():
            guessed = job.results()[0][0].token_ids[chunk.end - len(chunk.request.prompt) :]
            # Its table may have more spare rows than the main model's.
            drafts[chunk] = tuple(itertools.takewhile(lambda token: token < self._vocab, guessed))
        return drafts


def _job(chunk: Chunk, count: int) -> Job:
    """With the text's own rules and random numbers, so that the two models tend to draw the same tokens."""
    request = chunk.request
    options = dataclasses.replace(request.job.options, stop_strings=(), forced_eos_token_id=(), logprobs=None)
    job, tokens = Job(options, cache_salt=request.job.cache_salt), array.array("i", chunk.sequence.tokens)
    job.requests.append(
        dataclasses.replace(
            request, owner=weakref.ref(job), limit=chunk.end + count, sequences=[Sequence(tokens)], guide=None
        )
    )
    return job


def _bytes(model: Model) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))
