"""From a step's logits to a choice for each of its sequences: their options become arrays for `sample`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.processors import processed
from jaxformers.decoding.requests import Request
from jaxformers.decoding.rules import Changes, changes_for, yielding_to
from jaxformers.decoding.scheduler import LogitRow
from jaxformers.decoding.step import padded, sample_step
from jaxformers.kernels.sampling import SHORTLIST, Settings, all_allowed, changed, masked, may_be_drawn
from jaxformers.models.model import Model
from jaxformers.programs.program import Program

_ROOM = 512
"""For a row's changes. The host makes those of a row that has more."""
_DRAWS_AT_ONCE = 64

Rules = tuple[Changes, Settings]


class Choice(NamedTuple):
    """The next token, or a beam's candidates for it."""

    ids: list[int]
    scores: list[float]
    logprobs: list[float]
    ranks: list[float]
    """What beams' candidates compete by: their scores, with noise if they are drawn."""
    top: dict[int, float]

    @classmethod
    def of(cls, options: Options, ids: Int[np.ndarray, "2 count"], values: Float[np.ndarray, "3 count"]) -> "Choice":
        """From a row of `sample`'s result."""
        count, rivals = candidates_for(options), options.logprobs
        scores, logprobs = values[:2, :count].tolist()
        top = dict(zip(ids[1, :rivals].tolist(), values[2, :rivals].tolist(), strict=True)) if rivals else {}
        return cls(ids[0, :count].tolist(), scores, logprobs, scores, top)

    def logprob(self, place: int) -> TokenLogprob:
        return TokenLogprob(self.ids[place], self.logprobs[place], dict(self.top))


def candidates_for(options: Options) -> int:
    """Enough that `num_beams` of them go on even if every end token is among the best."""
    return 1 if options.num_beams == 1 else (1 + max(len(options.eos_token_id), 1)) * options.num_beams


class Draw:
    """A step's choices, from the moment that the device is asked for them."""

    def __init__(
        self, model: Model, logits: Float[Array, "rows vocab"], owners: list[LogitRow | None], room: int | None
    ) -> None:
        """`room` is that of `tokens`, if they are wanted."""
        self._logits, self._owners = logits, owners
        self.tokens: Int[Array, " room"] | None = None
        """Each row's, on the device."""
        rules = {row: rules_for(owner) for row, owner in enumerate(owners) if owner}  # The step is still running.
        if not rules:
            return
        count = max(SHORTLIST, padded(max(settings.candidates for _, settings in rules.values())))
        allowed = allowed_for(rules, owners, len(owners), logits.shape[1])
        self._scores = scores = _scores_from_host(logits, allowed, rules, owners)
        given = logits if scores is None else jax.device_put(scores, logits.sharding if logits.committed else None)
        arrays = as_arrays(rules, len(owners), _ROOM)
        *self._found, self.tokens = sample_step(logits, given, *arrays, allowed, **_static(model, count, room))

    def choices(self) -> list[tuple[LogitRow, Choice]]:
        """Waits for them."""
        if not any(self._owners):
            return []
        ids, values = (np.asarray(x)[..., : self._logits.shape[1]] for x in self._found)
        chosen = []
        for row, owner in enumerate(self._owners):
            if owner is not None:
                options = owner[0].request.job.options
                choice = Choice.of(options, ids[row], values[row])
                if self._scores is not None and options.mode == "beam-sample":
                    choice = _drawn_for_beam(owner, choice, np.asarray(self._logits)[row], self._scores[row])
                chosen.append((owner, choice))
        return chosen


def prepare_for(model: Model, logits: Any, room: int | None, has_grammar: bool) -> Callable[[], object]:
    """The program that a `Draw` needs for logits of that layout, short of over 32 beams or sampled ones."""
    arrays, allowed = as_arrays({}, logits.shape[0], _ROOM), all_allowed(*logits.shape) if has_grammar else None
    return sample_step.prepare(logits, logits, *arrays, allowed, **_static(model, SHORTLIST, room))


def allowed_for(rules: dict[int, Rules], owners: Sequence[Any], rows: int, vocab: int) -> np.ndarray | None:
    """If some rows have a grammar, what each row may choose. Bans that it overrules leave `rules`."""
    allowed = None
    for row, (changes, settings) in rules.items():
        chunk, index = owners[row]
        if chunk.request.guide is not None and not changes.are_forced:
            allowed = all_allowed(rows, vocab) if allowed is None else allowed
            allowed[row] = chunk.request.guide.allowed(chunk.tokens_through(index))
            rules[row] = yielding_to(allowed[row], changes), settings
    return allowed


def _static(model: Model, count: int, room: int | None) -> dict[str, Any]:
    return {"count": count, "room": room, "implementation": model.implementation, "mesh": model.mesh}


def rules_for(owner: LogitRow) -> Rules:
    chunk, index = owner
    request, job = chunk.request, chunk.request.job
    options, is_beam = job.options, job.options.num_beams > 1
    if job.scores_prompts:
        changes = Changes([request.prompt[index + 1]], are_forced=True)
    else:
        changes = changes_for(options, chunk.tokens_through(index), len(request.prompt), request.limit)
    draws, top_k = options.mode == "sample", options.top_k or 2**30
    return changes, Settings(
        SHORTLIST if draws and top_k <= SHORTLIST else candidates_for(options),
        options.logprobs or 0,
        is_beam,
        is_beam and options.renormalize_logits,
        changes.are_forced,
        options.repetition_penalty,
        options.presence_penalty,
        options.frequency_penalty,
        draws,
        uniform_for(request, index + 1) if draws else 0,
        options.temperature,
        top_k,
        options.top_p,
        options.min_p,
    )


def as_arrays(rules: dict[int, Rules], rows: int, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The changes and the settings, given those of some rows."""
    changes, settings = np.zeros((rows, 4, room), np.float32), [Settings()] * rows
    changes[:, 0] = -1
    for row in rules:
        own, settings[row] = rules[row]
        for place, values in enumerate(own[:4] if own.ids else ()):
            changes[row, place, : len(values)] = values[:room]
    return changes, np.fromiter(itertools.chain(*settings), np.float32).reshape(rows, -1)


def _scores_from_host(logits: Any, allowed: Any, rules: dict[int, Rules], owners: Sequence[Any]) -> np.ndarray | None:
    """If some rows need the host, all rows' scores. Theirs have had their changes, which leave `rules`."""
    jobs = {row: owners[row][0].request.job for row in rules}
    rows = [
        row
        for row, (changes, _) in rules.items()
        if len(changes.ids) > _ROOM or jobs[row].options.mode == "beam-sample" or jobs[row].processors
    ]
    if not rows:
        return None
    scores = np.array(logits)
    for row in rows:
        (changes, settings), own = rules[row], scores[row]
        ids, (_, biases, are_seen, times) = list(changes.ids), as_arrays({0: rules[row]}, 1, len(changes.ids))[0][0]
        if settings.normalizes:
            own -= own.max() + np.log(np.exp(own - own.max()).sum())
        if allowed is not None:
            own[:] = masked(own[None], allowed[row][None], xp=np)[0]
        own[ids] = changed(own[ids], biases, are_seen, times, settings, xp=np)
        if changes.are_forced:
            own[:], own[ids] = -np.inf, 0
        if jobs[row].processors:
            own[:] = processed(owners[row][0].request, owners[row][0].sequence.tokens, own)
        rules[row] = (Changes(), settings._replace(normalizes=0, is_forced=0))
    return scores


def uniform_for(request: Request, index: int) -> float:
    """Keyed by the seed and the token's index, so that neither neighbours nor a preemption change a sample."""
    turn, place = divmod(index - len(request.prompt), _DRAWS_AT_ONCE)
    return _draws(request.job.options.seed, request.number, request.sample, turn)[place]


@functools.lru_cache(maxsize=1024)
def _draws(seed: int, number: int, sample: int, turn: int) -> list[float]:
    return uniforms(np.array([*divmod(seed, 2**32), number, sample, turn * _DRAWS_AT_ONCE], np.uint32)).tolist()


@Program
def uniforms(stream: UInt32[Array, "5"]) -> Float[Array, " draws"]:
    key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, stream[2]), stream[3])
    indices = stream[4] + jnp.arange(_DRAWS_AT_ONCE, dtype=jnp.uint32)
    return jax.vmap(lambda index: jax.random.uniform(jax.random.fold_in(key, index), dtype=jnp.float32))(indices)


def _drawn_for_beam(owner: LogitRow, best: Choice, logits: np.ndarray, scores: np.ndarray) -> Choice:
    """With Gumbel noise on their ranks, the best of all beams' candidates are a draw without replacement."""
    (request, sequence, *_), index = owner
    options, count = request.job.options, len(best.ids)
    allowed = np.array(may_be_drawn(scores, np.array(rules_for(owner)[1], np.float32)))
    allowed[best.ids[: candidates_for(options) // options.num_beams]] = True  # Or the beams could not all go on.
    scores = np.where(allowed, scores / np.float32(options.temperature), -np.inf)
    if options.renormalize_logits:
        scores -= max(np.logaddexp.reduce(scores[allowed]), -1e30)
    noise = np.random.default_rng([options.seed, request.number, index, request.sequences.index(sequence)])
    ranks = scores + noise.gumbel(size=len(scores))
    ids = np.argpartition(-ranks, count - 1)[:count]
    logprobs = logits[ids] - logits[best.ids[0]] + best.logprobs[0]
    return Choice(ids.tolist(), scores[ids].tolist(), logprobs.tolist(), ranks[ids].tolist(), best.top)
