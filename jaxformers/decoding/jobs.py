"""What an engine is given to do, and what it has made of it so far."""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

from jaxformers.decoding.edits import Editor
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.rules import make_rules
from jaxformers.decoding.stopping import Spellings
from jaxformers.errors import InputError
from jaxformers.models.config import Config

# T5's window has no natural end, and an answer that has begun to repeat itself would take many minutes to fill it.
_LONGEST_ANSWER = 1024


class Continuation(NamedTuple):
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length"]
    logprobs: list[TokenLogprob] | None


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt, or one of its samples. It takes one line of a batch."""

    owner: "weakref.ref[Job]"
    """Weak, so that a finished job is freed at once, and not by the collector."""
    number: int
    sample: int
    prompt: list[int]
    source: list[int]
    """For an encoder-decoder, whose prompt is its start token."""
    limit: int
    """The length, with the prompt, at which it ends."""
    is_open_ended: bool
    """Whether only the room for it sets that limit, which it is then unlikely to reach."""
    found: list[Continuation] = dataclasses.field(default_factory=list)
    """Its best continuations once it is done. Before that, a stream's text so far."""
    stop_state: int = 0
    """Of the stop strings' automaton, after what was found."""
    is_done: bool = False

    @property
    def job(self) -> "Job":
        return cast(Job, self.owner())

    @property
    def text(self) -> list[int]:
        """What the cache must hold for it to go on. A request that gave up its line has more than its prompt."""
        return self.prompt + self.found[0].token_ids if self.found else self.prompt


class Job:
    """One call's prompts and options."""

    def __init__(
        self,
        config: Config,
        prompts: Sequence[list[int]],
        options: Options,
        *,
        is_chat: Sequence[bool] = (),
        editor: Editor | None = None,
        spellings: Spellings | None = None,
        streams: bool = False,
    ) -> None:
        """`is_chat` says it of each prompt, if any is one. Stop strings need `spellings`."""
        self.options, self.rules, self.editor, self.spellings = options, make_rules(options), editor, spellings
        self.streams = streams and options.num_beams == 1
        """Whether its texts are wanted as they grow. Beams settle on a text only at their end."""
        samples = options.num_return_sequences if options.mode == "sample" else 1
        self.requests = [
            self._request(config, number, sample, prompt, bool(is_chat and is_chat[number]))
            for number, prompt in enumerate(prompts)
            for sample in range(samples)
        ]
        self.changed = collections.deque(request for request in self.requests if request.is_done)
        """The requests that have grown or ended, for the caller to take."""
        self.waiting: collections.deque[Request] = collections.deque()
        self.requeue()
        self.is_over = False
        """Set once no engine will change it again."""
        self.is_cancelled = False
        self.runs_alone = False
        self.error: Exception | None = None

    def requeue(self) -> None:
        """Longest first, so that a batch holds prompts of like length."""
        unfinished = (request for request in self.requests if not request.is_done)
        self.waiting = collections.deque(sorted(unfinished, key=lambda request: -len(request.source or request.text)))

    def results(self) -> list[list[Continuation]]:
        """For each prompt, the sequences that were asked for."""
        found: dict[int, list[Continuation]] = collections.defaultdict(list)
        for request in self.requests:
            found[request.number] += request.found
        return list(found.values())

    def _request(self, config: Config, number: int, sample: int, ids: list[int], is_chat: bool) -> Request:
        options, start = self.options, config.decoder_start_token_id
        prompt, source = (ids, []) if start is None else ([start], ids)
        if len(prompt) >= options.max_length:
            raise InputError(
                f"A prompt has {len(prompt)} tokens, but the checkpoint's generation_config ends a text at "
                f"max_length={options.max_length}. Give max_new_tokens."
            )
        stated = options.limit(len(prompt), is_reply=is_chat or start is not None)
        limit = min(stated or config.max_length, config.max_length)
        if stated is None and source:
            limit = min(limit, max(_LONGEST_ANSWER, 2 * len(source), options.min_new_tokens + 1, options.min_length))
        request = Request(weakref.ref(self), number, sample, prompt, source, limit, is_open_ended=stated is None)
        if len(prompt) == request.limit:
            nothing = Continuation([], 0.0, "length", None if options.logprobs is None else [])
            request.found, request.is_done = [nothing] * options.results_a_line, True
        return request
