"""Continuing and scoring text with GPT-2 and CTRL."""

import functools
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from jaxformers.batching.rows import make_rows
from jaxformers.checkpoints.reading.generation import keys_left_out
from jaxformers.decoding.driver import Continuation, Decoding, Request, group_requests
from jaxformers.decoding.options import Options, parse_options
from jaxformers.decoding.rules import Rules, make_rules
from jaxformers.decoding.scoring import next_token_scores, sliding_windows
from jaxformers.decoding.stopping import Spellings, build_stops
from jaxformers.decoding.transcript import Transcript
from jaxformers.errors import InputError, check_integer
from jaxformers.models.placement import own_mesh
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.runners.control_codes import code_id, control_codes, warn_without_code
from jaxformers.runners.inputs import Batch, Input, in_chunks, types_of
from jaxformers.runners.progress import progress
from jaxformers.runners.runner import Runner
from jaxformers.text.tokenizer import codec_of

# A call of the loop costs about a millisecond, so a stream takes as many steps at once as last this long.
_STREAM_SECONDS = 0.02


@dataclass(frozen=True)
class Generation:
    """A prompt's continuation.

    `token_ids` end with the end token, or the token that completed a stop string, if there was one; `text`
    leaves both out, and is None without a tokenizer. `score` is the sum of the tokens' log-probabilities
    under the model, or for beam search the length-penalised score that ranked it.

    >>> result = jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=1)
    >>> result.text, result.token_ids, result.finish_reason
    (' four', [1440], 'length')
    """

    text: str | None
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length", "window"]


@dataclass(frozen=True)
class Attribution:
    """A control code's share (`score`) of the probability that all codes together give a text."""

    control_code: str
    score: float
    log_probability: float


class Generator(Runner):
    """Generates and scores text with a causal language model.

    >>> jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=3).text
    ' four, five'
    """

    _head = "causal-lm"
    _cuts_nothing = True
    _warned_of: frozenset[str] = frozenset()

    def generate(
        self, prompts: Input | Iterable[Input] | Batch, *, control_code: str | None = None, **options: Any
    ) -> Any:
        """A `Generation` for each prompt, or a list of them with `num_return_sequences` above 1.

        A prompt is a text or a list of ids with no padding. For padded ids, pass the tokenizer's whole result.

        The options have transformers' names and meanings: max_new_tokens (64), min_new_tokens, do_sample,
        temperature, top_k (50), top_p, num_beams, num_return_sequences, length_penalty, early_stopping,
        repetition_penalty, no_repeat_ngram_size, suppress_tokens, bad_words_ids, eos_token_id and
        stop_strings. `seed` makes sampling repeatable, and `control_code` goes before each of CTRL's prompts.
        Of the checkpoint's generation_config.json, the start and end tokens apply. A warning names the rest.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.generate("One, two, three,", max_new_tokens=3).text
        ' four, five'
        """
        inputs, single = self._inputs(prompts)
        parsed = self._options(options)
        results = self._generate(self._prompt_ids(inputs, control_code), parsed)
        shaped = [several if parsed.num_return_sequences > 1 else several[0] for several in results]
        return shaped[0] if single else shaped

    def stream(self, prompt: Input | Batch, *, control_code: str | None = None, **options: Any) -> Iterator[str]:
        """The text of `generate`, piece by piece. Computing stops when you stop reading.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> list(generator.stream("One, two, three,", max_new_tokens=3))
        [' four', ',', ' five']
        """
        parsed = self._options(options)
        if parsed.num_beams > 1 or parsed.num_return_sequences > 1:
            raise InputError("stream gives one text as it grows, so num_beams and num_return_sequences must be 1.")
        transcript = self._transcript(parsed)
        (ids,) = self._prompt_ids([self._only(prompt, "stream")], control_code)

        def pieces() -> Iterator[str]:
            if len(ids) == self._model.config.max_length:
                return
            decoding = Decoding(self._model, self._flat, [Request(ids, 0, 0)], parsed, self._rules(parsed))
            told, steps = 0, 1
            tokens = decoding.results()[0][0].token_ids
            while not decoding.done:
                yield from filter(None, (transcript.add([token], final=False) for token in tokens[told:]))
                told, start = len(tokens), time.perf_counter()
                decoding.advance(steps)
                tokens = decoding.results()[0][0].token_ids
                steps = math.ceil(steps * _STREAM_SECONDS / (time.perf_counter() - start))
            yield from filter(None, [transcript.add(tokens[told:], final=True)])

        return pieces()

    def score(self, texts: Input | Iterable[Input] | Batch) -> Any:
        """For each text, an array with the log-probability of each token after the first.

        >>> jf.Generator("distilbert/distilgpt2").score("The cat sat.").shape
        (3,)
        """
        inputs, single = self._inputs(texts)
        self._refuse_far_too_long(inputs)
        scores = list(self._scores(inputs))
        return scores[0] if single else scores

    def perplexity(self, text: Input | Batch, *, window: int | None = None, stride: int | None = None) -> float:
        """The perplexity of a text of any length.

        Args:
            window: The tokens read at once. The default is the model's limit.
            stride: How far the window moves. The default, half a window, gives later tokens at least half
                a window of context.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.perplexity("The cat sat.") < generator.perplexity("Sat cat the.")
        True
        """
        limit = self._model.config.max_length
        window = limit if window is None else check_integer("window", window, 2, limit)
        stride = window // 2 if stride is None else check_integer("stride", stride, 1, window - 1)
        (ids,), _ = self._to_ids([self._only(text, "perplexity")])
        if len(ids) < 2:
            raise InputError("The text has fewer than 2 tokens, so nothing in it can be scored.")
        spans = list(sliding_windows(len(ids), window, stride))
        scores = self._scores(ids[start:end] for start, end, _ in spans)
        total = sum(float(row[-fresh:].sum(dtype=np.float64)) for (*_, fresh), row in zip(spans, scores, strict=True))
        return math.exp(-total / (len(ids) - 1))

    def attribute(self, text: Input) -> list[Attribution]:
        """CTRL's source attribution: the control codes, ranked by how likely each makes `text`."""
        codes = self._control_codes("attribute")
        inputs = [self._only(text, "attribute")]
        self._refuse_far_too_long(inputs)
        (ids,), _ = self._to_ids(inputs)
        if not len(ids):
            raise InputError("The text is empty. attribute needs at least 1 token.")
        totals = np.array([row.sum(dtype=np.float64) for row in self._scores([code, *ids] for code in codes.values())])
        shares = np.exp(totals - np.logaddexp.reduce(totals))
        ranked = map(Attribution, codes, shares.tolist(), totals.tolist())
        return sorted(ranked, key=lambda source: -source.log_probability)

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = parse_options(given, self._model.config)
        left_out = keys_left_out(self._model.config, given)
        if news := [f"{key}={value!r:.60}" for key, value in left_out.items() if key not in self._warned_of]:
            self._warned_of = self._warned_of.union(left_out)
            warnings.warn(
                f"The checkpoint's generation_config sets {', '.join(news)}, which transformers would follow but "
                "which is left out here. Pass the options that you want yourself.",
                stacklevel=3,
            )
        return options

    def _scores(self, inputs: Iterable[Input]) -> Iterator[Float[np.ndarray, " length-1"]]:
        config, program = self._model.config, functools.partial(next_token_scores, self._flat)
        inputs = list(inputs)
        with progress(len(inputs)) as advance:
            for chunk in in_chunks(inputs):
                rows = make_rows(config, self._to_ids(chunk)[0])
                yield from (row[:-1] for row in self._run_rows(program, rows, per_token=True, advance=advance))

    def _generate(self, prompts: list[list[int]], options: Options) -> list[list[Generation]]:
        config, rules, wanted = self._model.config, self._rules(options), options.num_return_sequences
        requests = [
            Request(prompt, index, sample)
            for index, prompt in enumerate(prompts)
            if len(prompt) < config.max_length
            for sample in range(wanted if options.do_sample else 1)
        ]
        found: list[list[Continuation]] = [[] for _ in prompts]
        with progress(len(requests)) as advance:
            for group in group_requests(requests, options, self._model):
                decoding = Decoding(self._model, self._flat, group, options, rules)
                while not decoding.done:
                    decoding.advance()
                for request, continuations in zip(group, decoding.results(), strict=True):
                    found[request.number] += continuations[:wanted]
                advance(len(group))
        no_room = [Continuation([], 0.0, stopped=False)] * wanted
        return [[self._describe(one, options) for one in several or no_room] for several in found]

    def _describe(self, continuation: Continuation, options: Options) -> Generation:
        ids, score, stopped = continuation
        text = None if self.tokenizer is None else self._transcript(options).add(ids, final=True)
        return Generation(
            text,
            ids,
            score,
            "stop" if stopped else "length" if len(ids) == options.max_new_tokens else "window",
        )

    def _prompt_ids(self, inputs: Sequence[Input], control_code: str | None) -> list[list[int]]:
        config = self._model.config
        self._refuse_far_too_long(inputs)
        rows, _ = self._to_ids(inputs)
        if control_code is not None:
            code = code_id(control_code, self._control_codes("control_code"))
            rows = [[code, *row] for row in rows]
        if config.bos_token_id is not None:
            rows = [row if len(row) else [config.bos_token_id] for row in rows]
        checked = make_rows(config, rows)
        if (checked.lengths == 0).any():
            raise InputError("A prompt is empty, and this model has no start token. Give at least 1 token.")
        prompts = [
            checked.ids[start : start + length].tolist()
            for start, length in zip(checked.starts, checked.lengths, strict=True)
        ]
        if self.tokenizer is not None:
            warn_without_code(prompts, control_codes(config, self.tokenizer))
        return prompts

    def _control_codes(self, feature: str) -> dict[str, int]:
        if not ARCHITECTURES[self._model.config.model_type].control_codes:
            raise InputError(f"{feature} is for CTRL, but this is a {self._model.config.model_type} model.")
        return control_codes(self._model.config, self._require_tokenizer())

    def _rules(self, options: Options) -> Rules:
        with own_mesh(self._model):
            stops = build_stops(options.stop_strings, self._spellings) if options.stop_strings else None
            return make_rules(options, stops)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings.of(
            list(map(codec_of(self._require_tokenizer()).spelling, range(self._model.config.vocab_size)))
        )

    def _transcript(self, options: Options) -> Transcript:
        return Transcript(self._require_tokenizer(), options.eos_token_id, options.stop_strings)

    def _only(self, text: Input | Batch, method: str) -> Input:
        inputs, single = self._inputs(text)
        if not single and not (isinstance(text, Mapping) and len(inputs) == 1):
            raise InputError(f"{method} takes one text, or one list of token ids, but got a list of {len(inputs)}.")
        return inputs[0]

    def _to_ids(self, inputs: Sequence[Any], max_length: int | None = None) -> tuple[list[Any], int]:
        if types_of(inputs) is not None:
            raise InputError("A Generator takes no token_type_ids other than 0. Call the model itself for those.")
        return super()._to_ids(inputs, max_length)
