"""One step of beam search, with transformers' rules for finishing and stopping."""

import array
import math
from typing import NamedTuple

from jaxformers.decoding.endings import completes_grammar, ended, spelt_on
from jaxformers.decoding.page_tables import PageTables
from jaxformers.decoding.requests import Request, Sequence, State

# What a banned continuation scores, if it is all that is left.
_BANNED = -1e30


class _Candidate(NamedTuple):
    score: float
    beam: Sequence
    place: int
    """Among that beam's candidates."""
    tail: bytes
    stops: bool


def extend_beams(request: Request, tables: PageTables) -> None:
    """Once every beam has its candidates."""
    options, beams = request.job.options, request.sequences
    candidates, length = _best(request), len(beams[0].tokens) + 1
    if request.guide is not None:  # What it forbids is no result, even if nothing else is left.
        candidates = [candidate for candidate in candidates if candidate.score > -math.inf]
    is_last = length >= request.limit or all(candidate.stops for candidate in candidates)
    penalty = (length - len(request.prompt)) ** options.length_penalty

    # A candidate that ends becomes a result only if it would have been one of the beams.
    hypotheses = list(request.hypotheses)
    for score, beam, place, _, stops in candidates[: options.num_beams]:
        if is_last or (stops and score > -math.inf):
            hypotheses.append(ended(request, beam, beam.candidates, place, max(score / penalty, _BANNED), stops))
    request.hypotheses = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[: options.num_beams]

    going = [candidate for candidate in candidates if not candidate.stops][: options.num_beams]
    if is_last or _is_settled(request, going[0].score, length):
        # A grammar may allow fewer texts than are asked for.
        best = request.hypotheses
        request.results = (best + best[-1:] * options.num_return_sequences)[: options.num_return_sequences]
        return
    going = [candidate for candidate in going if candidate.score > -math.inf] or going[:1]
    request.sequences = [_child(candidate, options.logprobs is not None) for candidate in going]
    tables.fork(beams, [candidate.beam for candidate in going])


def _best(request: Request) -> list[_Candidate]:
    """As many of all beams' candidates as one beam has, best first."""
    beams = request.sequences
    count, job = len(beams[0].candidates.ids), request.job
    # Summed in float32, as a loop of several steps does, so that the two make the same choice.
    ranks = array.array("f", [beam.score + rank for beam in beams for rank in beam.candidates.ranks])
    scores = array.array("f", [beam.score + score for beam in beams for score in beam.candidates.scores])
    candidates = []
    for pick in sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True)[:count]:
        beam, place = beams[pick // count], pick % count
        tail, stops = spelt_on(job, beam.tail, token := beam.candidates.ids[place])
        stops = stops or (scores[pick] > -math.inf and completes_grammar(request, beam, token))
        candidates.append(_Candidate(scores[pick], beam, place, tail, stops))
    return sorted(candidates, key=lambda candidate: -candidate.score)


def _is_settled(request: Request, best: float, length: int) -> bool:
    """Whether it has all its results, and `early_stopping` sees no hope of a better one."""
    options = request.job.options
    if len(request.hypotheses) < options.num_beams:
        return False
    if options.early_stopping == "never":
        length = request.limit if options.length_penalty > 0 else length
    elif options.early_stopping:
        return True
    return best / (length - len(request.prompt)) ** options.length_penalty <= request.hypotheses[-1].score


def _child(candidate: _Candidate, has_logprobs: bool) -> Sequence:
    score, beam, place, tail, _ = candidate
    tokens = beam.tokens[:]
    tokens.append(beam.candidates.ids[place])
    logprobs = [*beam.logprobs, beam.candidates.logprob(place)] if has_logprobs else []
    cached = (beam.pages[:], beam.computed, beam.hashes, State(beam.state.slot), beam.horizon)
    return Sequence(tokens, score, logprobs, tail, None, *cached)
