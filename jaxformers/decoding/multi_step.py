"""Several steps of decoding in one call, for a few sequences.

A call costs milliseconds, which is half of what a small model's step does. So a loop repeats `step` and `sample`, and
records what was chosen. The host then goes through that record as if it had taken the steps one by one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxformers.decoding.edits import Edits
from jaxformers.decoding.guided_steps import GuidedSteps
from jaxformers.decoding.pool import copy_pages
from jaxformers.decoding.rules import steps_unchanged
from jaxformers.decoding.sampler import allowed_for, as_arrays, candidates_for, rules_for, uniform_for
from jaxformers.decoding.scheduler import Chunk
from jaxformers.decoding.step import StepInputs, edited_lines, padded, step
from jaxformers.decoding.time_rules import after
from jaxformers.kernels.cpu.host_calls import ask_host, can_ask_host
from jaxformers.kernels.delta_rule_xla import PADDING
from jaxformers.kernels.pages import PAGE_TOKENS, Pages
from jaxformers.kernels.sampling import SHORTLIST, Settings, all_allowed, sample
from jaxformers.layers.paged_cache import Memory
from jaxformers.models.model import Model
from jaxformers.programs.program import donating
from jaxformers.programs.signatures import FlatModel

MOST_STEPS, MOST_ROWS = 16, 8
_ROOM, _MOST_ENDS = 1024, 8
_UNIFORM = Settings._fields.index("uniform")


class Loop(NamedTuple):
    steps: Int[Array, ""]
    changes: Float[Array, "rows 4 room"]
    settings: Float[Array, "steps rows settings"]
    ends: Int[Array, "rows ends"]
    """The loop stops at any of these tokens."""
    beam_scores: Float[Array, " rows"] | None
    """If the rows are one request's beams."""
    allowed: UInt32[Array, "rows words"] | None
    """If the loop can follow a grammar."""
    host: Any
    """Its `GuidedSteps`, if any. The program gets a key for them."""


class Record(NamedTuple):
    steps: Int[Array, ""]
    chosen: Float[Array, "steps rows 5 count"]
    """`sample`'s ids and then its values. A float32 holds any id exactly."""
    table: Int[Array, " entries"]
    """As the last step used it."""


def loop_for(chunks: list[Chunk], most_steps: int, model: Model) -> Loop | None:
    """For a step that only decodes, unless its rules or its beams need the host after each token."""
    if len(chunks) > MOST_ROWS or not all(map(decodes, chunks)):
        return None
    if any(len(chunk.request.job.options.eos_token_id) > _MOST_ENDS for chunk in chunks):
        return None
    is_guided, vocab = any(chunk.request.guide for chunk in chunks), model.config.vocab_size
    if any(chunk.request.job.processors for chunk in chunks) or (is_guided and not can_ask_host(model.implementation)):
        return None
    steps = min(most_steps, *(steps_unchanged(chunk.request, chunk.end) for chunk in chunks))
    if has_beams := any(chunk.request.job.options.num_beams > 1 for chunk in chunks):
        steps = min(steps, _steps_for_beams(chunks, vocab)) if can_fork(model) else 0
    rules = {row: rules_for((chunk, chunk.start)) for row, chunk in enumerate(chunks)}
    if not steps or any(len(changes.ids) + steps > _ROOM for changes, _ in rules.values()):
        return None

    rows = (edited_lines if chunks[0].request.job.editor else padded)(len(chunks))
    allowed = allowed_for(rules, [(chunk, chunk.start) for chunk in chunks], rows, vocab)
    loop: Any = empty_loop(model, rows, has_beams, rules)
    if allowed is not None:
        # Bans that gave way to a grammar hold again at the next token.
        changes = [rules_for((chunk, chunk.start))[0] for chunk in chunks]
        steps = steps if changes == [own for own, _ in rules.values()] else 1
        may_draft = len(chunks) < MOST_ROWS and not chunks[0].request.job.editor
        loop = loop._replace(allowed=allowed, host=GuidedSteps(chunks, changes, may_draft))
    for row, (request, sequence, _, end, *_) in enumerate(chunks):
        options = request.job.options
        loop.ends[row, : len(options.eos_token_id)] = options.eos_token_id
        if options.do_sample:
            loop.settings[:steps, row, _UNIFORM] = [uniform_for(request, index) for index in range(end, end + steps)]
        if has_beams:
            loop.beam_scores[row] = sequence.score
    return loop._replace(steps=np.int32(steps))


def can_fork(model: Model) -> bool:
    """The loop copies beams' pages, but not their states."""
    return not model.backbone.spec.delta_nets


def decodes(chunk: Chunk) -> bool:
    is_newest = len(chunk.request.prompt) <= chunk.start == len(chunk.sequence.tokens) - 1
    return is_newest and chunk.sequence.awaited is None


def _steps_for_beams(chunks: list[Chunk], vocab: int) -> int:
    """0 unless the step is one plain search. Its beams stay within the page that each has to itself."""
    request = chunks[0].request
    options = request.job.options
    is_alone = len(chunks) == options.num_beams and chunks[-1].request is request
    is_plain = not (options.do_sample or options.stop_strings or request.job.editor or request.guide)
    if not (is_alone and is_plain) or candidates_for(options) > min(SHORTLIST, vocab):
        return 0
    may_soon_settle = len(request.hypotheses) == options.num_beams
    return min(PAGE_TOKENS - chunks[0].start % PAGE_TOKENS, 2 if may_soon_settle else MOST_STEPS)


def empty_loop(model: Model, rows: int, has_beams: bool, rules: Any = None) -> Loop:
    changes, settings = as_arrays(rules or {}, rows, _ROOM)
    ends = np.full((rows, _MOST_ENDS), -1, np.int32)
    beam_scores = np.full(rows, -np.inf, np.float32) if has_beams else None
    follows_grammars = can_ask_host(model.implementation) and not has_beams
    allowed = all_allowed(rows, model.config.vocab_size) if follows_grammars else None
    return Loop._make((np.int32(1), changes, np.tile(settings, (MOST_STEPS, 1, 1)), ends, beam_scores, allowed, None))


class _State(NamedTuple):
    memory: Memory
    inputs: StepInputs
    loop: Loop
    record: Record
    goes_on: Array


@donating("memory")
def decode(
    flat: FlatModel, memory: Memory, inputs: StepInputs, loop: Loop, edits: Edits, *, spelled_out: bool
) -> tuple[Memory, Record]:
    """Each row has one token, and pages for all the steps."""
    rows, implementation = inputs.ids.size, flat.model.implementation
    is_real = inputs.own.starts.ravel() >= 0

    # Each fusion takes XLA as long to compile as several blocks do, so these lines are written to make few.
    def take_step(state: _State) -> _State:
        memory, inputs, loop, record, _ = state
        at, table = record.steps, inputs.own.table
        memory, logits = step(flat, memory, inputs, edits, spelled_out=spelled_out)
        settings = jax.lax.dynamic_index_in_dim(loop.settings, at, keepdims=False, allow_negative_indices=False)
        ids, values = sample(logits, None, loop.changes, settings, loop.allowed, implementation=implementation)
        chosen = jnp.concatenate([ids.astype(jnp.float32), values], 1)
        chosen = jax.lax.dynamic_update_index_in_dim(record.chosen, chosen, at, 0, allow_negative_indices=False)
        record, tokens = Record(at + 1, chosen, table), ids[:, 0, 0]
        if loop.beam_scores is None:
            goes_on = ((tokens[:, None] != loop.ends) & (record.steps < loop.steps)).all()
        else:
            scores, parents, tokens, is_clear = _best_beams(loop, ids[:, 0], values[:, 0], is_real)
            loop = loop._replace(beam_scores=scores, changes=loop.changes[parents])
            goes_on = is_clear & (record.steps < loop.steps)
            pages, table = _forked(memory.pages, inputs, parents, is_real & goes_on)
            memory = memory._replace(pages=pages)
            if inputs.times is not None:
                inputs = inputs._replace(times=inputs.times._replace(states=inputs.times.states[parents]))
        if loop.allowed is not None:
            allowed, may_go_on = ask_host(loop.host, tokens, loop.allowed)
            loop, goes_on = loop._replace(allowed=allowed), goes_on & may_go_on
        own = inputs.own._replace(table=table, indices=inputs.own.indices + 1)
        inputs = inputs._replace(
            ids=tokens.reshape(inputs.ids.shape), own=own, times=inputs.times and after(inputs.times, tokens)
        )
        if inputs.moves is not None:
            inputs = inputs._replace(
                moves=inputs.moves._replace(reads=jnp.where(own.starts < 0, PADDING, inputs.moves.writes))
            )
        return _State(memory, inputs, loop._replace(changes=_with_token(loop.changes, tokens)), record, goes_on)

    record = Record(jnp.int32(0), jnp.zeros((MOST_STEPS, rows, 5, SHORTLIST), jnp.float32), inputs.own.table)
    end = jax.lax.while_loop(
        lambda state: state.goes_on, take_step, _State(memory, inputs, loop, record, jnp.bool_(True))
    )
    return end.memory, end.record


def _with_token(changes: Float[Array, "rows 4 room"], tokens: Int[Array, " rows"]) -> Array:
    """Each row's new token has now been seen, and generated once more."""
    token = tokens.astype(jnp.float32)[:, None, None]
    place = jax.lax.argmax((changes[:, :1] == token) | (changes[:, :1] < 0), 2, jnp.int32)
    is_id, _, is_seen, is_times = np.eye(4, dtype=bool)[:, None, :, None]
    new = jnp.where(is_id, token, jnp.where(is_seen, 1, changes + is_times.astype(np.float32)))
    places = jax.lax.broadcasted_iota(jnp.int32, changes.shape, 2)
    return jnp.where(places == place[..., None], new, changes)


def _best_beams(loop: Any, ids: Array, scores: Array, is_real: Array) -> tuple[Array, Array, Array, Array]:
    """What `extend_beams` will choose, and whether that is certain: none of them is banned, or an end token."""
    is_asked = jnp.arange(SHORTLIST, dtype=jnp.float32)[None] < loop.settings[0, :, :1]
    totals = jnp.where(is_asked, loop.beam_scores[:, None] + scores, -jnp.inf)
    best, picks = jax.lax.top_k(totals.ravel(), len(ids))
    tokens = ids.ravel()[picks]
    is_clear = (best > -jnp.inf) & (tokens[:, None] != loop.ends[:1]).all(-1)
    return best, picks // SHORTLIST, tokens, (is_clear | ~is_real).all()


def _forked(pages: Pages, inputs: StepInputs, parents: Array, is_real: Array) -> tuple[Pages, Array]:
    """Each beam takes its parent's table. A later child gets a copy of the last page, in that of a childless beam."""
    table, rows = inputs.own.table, jnp.arange(len(parents), dtype=jnp.int32)
    size = inputs.own.indices[0, 0] // PAGE_TOKENS + 1
    lasts = rows * size + size - 1
    is_child = (parents[:, None] == rows[None]) & is_real[:, None]
    is_later = is_real & (jnp.cumsum(is_child, 0, jnp.int32)[rows, parents] > 1)
    (childless,) = jnp.nonzero(~is_child.any(0), size=len(rows))
    spare = table[lasts[childless[jnp.cumsum(is_later, dtype=jnp.int32) - 1]]]
    entries = jnp.arange(len(table), dtype=jnp.int32)
    table = table[parents[entries // size] * size + entries % size]
    copies = jnp.where(is_later[:, None], jnp.stack([table[lasts], spare], 1), -1)
    pages = copy_pages(pages, copies[jnp.argsort(~is_later)], mesh=None)
    return pages, table.at[lasts].set(jnp.where(is_later, spare, table[lasts]), mode="drop")
