"""Adding a chosen token to a sequence, and telling whether its text ends there."""

import array

from jaxformers.decoding.requests import Continuation, Job, Request, Sequence
from jaxformers.decoding.sampler import Choice


def append(request: Request, sequence: Sequence, choice: Choice) -> None:
    """For greedy search, sampling, and the scoring of a prompt."""
    job, token = request.job, choice.ids[0]
    logprobs = [] if job.options.logprobs is None else [choice.logprob(0)]
    if job.scores_prompts:
        sequence.logprobs += logprobs
        if len(sequence.logprobs) == len(sequence.tokens):
            request.results = [Continuation(request.prompt[1:], 0.0, "length", sequence.logprobs)]
        return
    score, (tail, stops) = sequence.score + choice.logprobs[0], spelt_on(job, sequence.tail, token)
    stops = stops or completes_grammar(request, sequence, token)
    if stops or len(sequence.tokens) + 1 >= request.limit:
        request.results = [ended(request, sequence, choice, 0, score, stops)]
        return
    # No call comes between these, so Ctrl-C cannot leave the sequence half changed.
    sequence.score, sequence.tail = score, tail
    sequence.logprobs += logprobs
    sequence.tokens.append(token)


def completes_grammar(request: Request, sequence: Sequence, token: int) -> bool:
    """Asked only where no end token could follow to say so."""
    may_end_later = request.job.options.eos_token_id and len(sequence.tokens) + 1 < request.limit
    if request.guide is None or may_end_later:
        return False
    return request.guide.is_complete(sequence.tokens + array.array("i", [token]))


def spelt_on(job: Job, tail: bytes, token: int) -> tuple[bytes, bool]:
    """A text's tail after one more token, and whether the text stops there."""
    options = job.options
    if job.spelling is None:
        return tail, token in options.eos_token_id
    text, stops = tail + job.spelling(token), [stop.encode() for stop in options.stop_strings]
    return text[-max(map(len, stops)) :], token in options.eos_token_id or any(stop in text for stop in stops)


def ended(request: Request, sequence: Sequence, choice: Choice, place: int, score: float, stops: bool) -> Continuation:
    """A sequence with that candidate as its last token."""
    options = request.job.options
    ids = [*sequence.tokens[len(request.prompt) :], choice.ids[place]]
    logprobs = None if options.logprobs is None else [*sequence.logprobs, choice.logprob(place)]
    was_forced = len(sequence.tokens) + 1 == request.limit and options.forced_eos_token_id
    return Continuation(ids, score, "stop" if stops and not was_forced else "length", logprobs)
