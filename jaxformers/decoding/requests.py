"""What an engine is given. A job is one call. It has a request for each sample, with a sequence for each beam."""

import array
import dataclasses
import secrets
import weakref
from collections import abc
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.errors import InputError
from jaxformers.models.config import Config

if TYPE_CHECKING:
    from jaxformers.constraints.guide import Guide

# T5's window has no natural end, and an answer that has begun to repeat itself would take many minutes to fill it.
_LONGEST_ANSWER = 1024


class Continuation(NamedTuple):
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length"]
    logprobs: list[TokenLogprob] | None


@dataclasses.dataclass(eq=False)
class Features:
    """A source that is a spectrogram. Its keys and values outlast a job, for as long as it `is_wanted`."""

    values: Float[np.ndarray, "bands frames"]
    tokens: int
    is_wanted: bool = True
    key: bytes = dataclasses.field(default_factory=secrets.token_bytes)

    def __len__(self) -> int:
        return self.tokens


@dataclasses.dataclass(slots=True)
class Pace:
    """How one drafter has fared on a sequence."""

    length: int = 4
    """Of its next draft."""
    gain: float = 0.0
    """The steps that its recent drafts have saved, less what they cost."""
    rest: int = 1
    rests_until: int = 0
    """After drafts that did not pay, it waits for `rest` tokens: until the text has this length."""


@dataclasses.dataclass(slots=True)
class State:
    """Where a sequence's recurrent layers keep their states. -1 stands for no slot, and a state of zeros."""

    slot: int = -1
    """After its computed tokens."""
    read: int = -1
    """Where the planned step begins."""
    written: dict[int, int] = dataclasses.field(default_factory=dict)
    """The slots that the planned step fills, by the index of the token that each follows."""
    shared_length: int = 0
    """How much of its text another's has begun with too."""


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    tokens: array.array
    """The prompt, and what has been generated."""
    score: float = 0.0
    logprobs: list[TokenLogprob] = dataclasses.field(default_factory=list)
    tail: bytes = b""
    """The end of the generated text, in which a stop string may have begun."""
    candidates: Any = None
    """A beam's best next tokens, while it waits for the other beams'."""
    pages: list[int] = dataclasses.field(default_factory=list)
    """Its page table. Those that a sliding window has given back are -1."""
    computed: int = 0
    """How many of its tokens have their keys and values in those pages, counting the step that is planned."""
    hashes: list[bytes] = dataclasses.field(default_factory=list)
    """Of each full page with all that comes before it."""
    state: State = dataclasses.field(default_factory=State)
    horizon: int = 0
    """For rotary positions that follow a text's length: the one that its keys were turned for."""
    awaited: int | None = None
    """While the next step is planned ahead: the row of the running step that gives one more token."""
    paces: dict[Any, Pace] = dataclasses.field(default_factory=dict)
    drafter: Any = None
    """Whose its last draft was."""
    patience: int = 4
    """The steps that it takes, when it has no draft, before it looks for one again."""

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.awaited is not None)


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """What is admitted, preempted and finished as a whole."""

    owner: "weakref.ref[Job]"
    """Weak, so that a finished job is freed at once, and not by the collector."""
    number: int
    sample: int
    prompt: list[int]
    source: Any
    """An encoder-decoder's ids or `Features`. Its prompt is then its start token and whatever it is to continue."""
    limit: int
    """The length, with the prompt, at which it ends."""
    is_open_ended: bool
    """Whether that limit may give way to the cache's budget."""
    shard: int = 0
    sequences: list[Sequence] = dataclasses.field(default_factory=list)
    source_pages: list[int] = dataclasses.field(default_factory=list)
    hypotheses: list[Continuation] = dataclasses.field(default_factory=list)
    """The best beams that have ended so far."""
    results: list[Continuation] | None = None
    guide: "Guide | None" = None
    """If a grammar constrains it."""

    @property
    def job(self) -> "Job":
        return cast(Job, self.owner())

    def start(self) -> None:
        """With no pages. A single sequence keeps its tokens. Beams begin again, since only so do they share pages."""
        job = self.job
        if job.options.num_beams > 1 or not self.sequences:
            tokens = self.prompt[:-1] if job.scores_prompts else self.prompt
            self.sequences, self.hypotheses = [Sequence(array.array("i", tokens))], []
        first = self.sequences[0]
        first.pages, first.computed, first.state, self.source_pages = [], 0, State(), []

    def first_sampled(self, sequence: Sequence) -> int:
        """The index of the first token whose logits are still wanted."""
        return len(sequence.logprobs) if self.job.scores_prompts else sequence.length - 1


@dataclasses.dataclass(eq=False)
class Job:
    options: Options
    spelling: abc.Callable[[int], bytes] | None = None
    """Of each token, for stop strings."""
    editor: Any = None
    """The `Editor` of a call with `replace=`."""
    processors: abc.Sequence[abc.Callable[..., Any]] = ()
    """A user's functions of the ids so far and the next token's scores."""
    whole_until: int | None = None
    """Set for a text under Whisper's rules for times: the token of the time up to which no phrase is cut."""
    cache_salt: str = ""
    scores_prompts: bool = False
    """Whether its results are its prompts' own tokens after the first, with their logprobs."""
    streams: bool = False
    """Whether its texts are wanted as they grow."""
    on_progress: abc.Callable[[Request], object] = lambda request: None
    """Told of each request that has grown or ended, on whichever thread takes the step."""
    is_cancelled: abc.Callable[[], bool] = lambda: False
    requests: list[Request] = dataclasses.field(default_factory=list)
    runs_alone: bool = False
    """Set once it was in a step that failed. Steps of its own then tell whose error it was."""
    error: Exception | None = None
    is_over: bool = False
    """Set once no engine will change it again."""

    def add(
        self,
        config: Config,
        ids: Any,
        *,
        begun: abc.Sequence[int] = (),
        before_start: abc.Sequence[int] = (),
        is_reply: bool = False,
        may_be_cut: bool = False,
    ) -> list[Request]:
        """One more prompt or source, with what an encoder-decoder has `begun` to answer.

        With `may_be_cut`, even a stated length gives way to the cache's budget.
        """
        options, start, before = self.options, config.decoder_start_token_id, len(self.requests)
        prompt, source = (ids, []) if start is None else ([*before_start, start, *begun], ids)
        if len(prompt) >= options.max_length:
            raise InputError(
                f"A prompt has {len(prompt)} tokens, but the checkpoint's generation_config ends a text at "
                f"max_length={options.max_length}. Give max_new_tokens."
            )
        stated = len(prompt) if self.scores_prompts else options.limit(len(prompt), is_reply or start is not None)
        limit = min(stated or config.max_length, config.max_length)
        if stated is None and source:
            longest = max(_LONGEST_ANSWER, 2 * len(source), options.min_new_tokens + 1, options.min_length)
            limit = min(limit, len(begun) + longest)
        number = self.requests[-1].number + 1 if self.requests else 0
        for sample in range(options.num_return_sequences // options.results_a_request):
            request = Request(weakref.ref(self), number, sample, prompt, source, limit, stated is None or may_be_cut)
            if len(prompt) == (1 if self.scores_prompts else limit):
                nothing = Continuation([], 0.0, "length", None if options.logprobs is None else [])
                request.results = [nothing] * options.results_a_request
            self.requests.append(request)
        return self.requests[before:]

    def results(self) -> list[list[Continuation]]:
        """For each prompt, the sequences that were asked for."""
        found = [one for request in self.requests for one in request.results or ()]
        size = self.options.num_return_sequences
        return [found[start : start + size] for start in range(0, len(found), size)]
