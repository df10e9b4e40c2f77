"""Several steps of decoding in one call, for a few sequences.

A call costs milliseconds, which is half of what a small model's step does. So a loop repeats `step` and `sample`, and
records what was chosen. The host then goes through that record as if it had taken the steps one by one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.decoding.edits import Edits
from jaxformers.decoding.pool import copy_pages
from jaxformers.decoding.rules import steps_unchanged
from jaxformers.decoding.sampler import as_arrays, candidates_for, rules_for, uniform_for
from jaxformers.decoding.scheduler import Chunk
from jaxformers.decoding.step import StepInputs, edited_lines, padded, step
from jaxformers.kernels.pages import PAGE_TOKENS, Pages
from jaxformers.kernels.sampling import SHORTLIST, Settings, sample
from jaxformers.programs.program import donating
from jaxformers.programs.signatures import FlatModel

MOST_STEPS, MOST_ROWS = 16, 8
_ROOM, _MOST_ENDS = 1024, 8


class Loop(NamedTuple):
    steps: Int[Array, ""]
    changes: Float[Array, "rows 4 room"]
    settings: Float[Array, "rows settings"]
    uniforms: Float[Array, "steps rows"]
    ends: Int[Array, "rows ends"]
    """The loop stops at any of these tokens."""
    beam_scores: Float[Array, " rows"] | None
    """If the rows are one request's beams."""


class Record(NamedTuple):
    steps: Int[Array, ""]
    ids: Int[Array, "steps rows 2 count"]
    values: Float[Array, "steps rows 3 count"]
    table: Int[Array, " entries"]
    """As the last step used it."""


def loop_for(chunks: list[Chunk], most_steps: int, vocab: int) -> Loop | None:
    """For a step that only decodes, unless its rules or its beams need the host after each token."""
    if len(chunks) > MOST_ROWS or not all(map(_decodes, chunks)):
        return None
    steps = min(most_steps, *(steps_unchanged(chunk.request, chunk.end) for chunk in chunks))
    if has_beams := any(chunk.request.job.options.num_beams > 1 for chunk in chunks):
        steps = min(steps, _steps_for_beams(chunks, vocab))
    rules = {row: rules_for((chunk, chunk.start)) for row, chunk in enumerate(chunks)}
    if not steps or any(len(changes.ids) + steps > _ROOM for changes, _ in rules.values()):
        return None

    loop: Any = empty_loop((edited_lines if chunks[0].request.job.editor else padded)(len(chunks)), has_beams, rules)
    for row, (request, sequence, _, end, _) in enumerate(chunks):
        options = request.job.options
        loop.ends[row, : len(options.eos_token_id)] = options.eos_token_id
        if options.do_sample:
            loop.uniforms[:steps, row] = [uniform_for(request, index) for index in range(end, end + steps)]
        if has_beams:
            loop.beam_scores[row] = sequence.score
    return loop._replace(steps=np.int32(steps))


def _decodes(chunk: Chunk) -> bool:
    is_newest = len(chunk.request.prompt) <= chunk.start == len(chunk.sequence.tokens) - 1
    return is_newest and len(chunk.request.job.options.eos_token_id) <= _MOST_ENDS


def _steps_for_beams(chunks: list[Chunk], vocab: int) -> int:
    """0 unless the step is one plain search. Its beams stay within the page that each has to itself."""
    request = chunks[0].request
    options = request.job.options
    is_alone = len(chunks) == options.num_beams and chunks[-1].request is request
    is_plain = not (options.do_sample or options.stop_strings or request.job.editor)
    if not (is_alone and is_plain) or candidates_for(options) > min(SHORTLIST, vocab):
        return 0
    may_soon_settle = len(request.hypotheses) == options.num_beams
    return min(PAGE_TOKENS - chunks[0].start % PAGE_TOKENS, 2 if may_soon_settle else MOST_STEPS)


def empty_loop(rows: int, has_beams: bool, rules: Any = None) -> Loop:
    uniforms, ends = np.zeros((MOST_STEPS, rows), np.float32), np.full((rows, _MOST_ENDS), -1, np.int32)
    beam_scores = np.full(rows, -np.inf, np.float32) if has_beams else None
    return Loop._make((np.int32(1), *as_arrays(rules or {}, rows, _ROOM), uniforms, ends, beam_scores))


class _State(NamedTuple):
    pages: Pages
    inputs: StepInputs
    loop: Loop
    record: Record
    goes_on: Array


@donating("pages")
def decode(
    flat: FlatModel, pages: Pages, inputs: StepInputs, loop: Loop, edits: Edits, *, spelled_out: bool
) -> tuple[Pages, Record]:
    """Each row has one token, and pages for all the steps."""
    rows, implementation = inputs.ids.size, flat.model.implementation
    is_real = inputs.own.starts.ravel() >= 0

    def take_step(state: _State) -> _State:
        pages, inputs, loop, record, _ = state
        pages, logits = step(flat, pages, inputs, edits, spelled_out=spelled_out)
        settings = loop.settings.at[:, Settings._fields.index("uniform")].set(loop.uniforms[record.steps])
        ids, values = sample(logits, None, loop.changes, settings, implementation=implementation)
        at, table = record.steps, inputs.own.table
        record = Record(at + 1, record.ids.at[at].set(ids), record.values.at[at].set(values), table)
        tokens, goes_on = ids[:, 0, 0], record.steps < loop.steps
        if loop.beam_scores is None:
            goes_on &= ~(tokens[:, None] == loop.ends).any()
        else:
            scores, parents, tokens, is_clear = _best_beams(loop, ids[:, 0], values[:, 0], is_real)
            loop, goes_on = loop._replace(beam_scores=scores, changes=loop.changes[parents]), goes_on & is_clear
            pages, table = _forked(pages, inputs, parents, is_real & goes_on)
        own = inputs.own._replace(table=table, indices=inputs.own.indices + 1)
        inputs = inputs._replace(ids=tokens.reshape(inputs.ids.shape), own=own)
        return _State(pages, inputs, loop._replace(changes=_with_token(loop.changes, tokens)), record, goes_on)

    ids, values = (
        jnp.zeros((MOST_STEPS, rows, 2, SHORTLIST), jnp.int32),
        jnp.zeros((MOST_STEPS, rows, 3, SHORTLIST), jnp.float32),
    )
    start = _State(pages, inputs, loop, Record(jnp.int32(0), ids, values, inputs.own.table), jnp.bool_(True))
    end = jax.lax.while_loop(lambda state: state.goes_on, take_step, start)
    return end.pages, end.record


def _with_token(changes: Float[Array, "rows 4 room"], tokens: Int[Array, " rows"]) -> Array:
    """Each row's new token has now been seen, and generated once more."""
    rows, token = jnp.arange(len(tokens), dtype=jnp.int32), tokens.astype(jnp.float32)
    place = ((changes[:, 0] == token[:, None]) | (changes[:, 0] < 0)).argmax(-1).astype(jnp.int32)
    _, bias, _, times = changes[rows, :, place].T
    return changes.at[rows, :, place].set(jnp.stack([token, bias, jnp.ones_like(token), times + 1], 1))


def _best_beams(loop: Any, ids: Array, scores: Array, is_real: Array) -> tuple[Array, Array, Array, Array]:
    """What `extend_beams` will choose, and whether that is certain: none of them is banned, or an end token."""
    is_asked = jnp.arange(SHORTLIST, dtype=jnp.float32)[None] < loop.settings[:, :1]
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
