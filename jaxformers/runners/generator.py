"""Continuing and scoring text with a language model."""

import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from jaxformers.batching.rows import make_rows
from jaxformers.decoding.driver import Continuation, Decoding, Job, Request, group_requests
from jaxformers.decoding.edits import Editor, activation_widths
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import Prefixes
from jaxformers.decoding.rules import make_rules
from jaxformers.decoding.scoring import next_token_scores, sliding_windows, target_scores
from jaxformers.decoding.stopping import Spellings, build_stops
from jaxformers.decoding.transcript import Answer, Transcript
from jaxformers.errors import InputError, check_integer
from jaxformers.hub.sources import Source
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.models.replacements import Replacement
from jaxformers.runners.control_codes import code_id, control_codes, warn_without_code
from jaxformers.runners.generation_settings import GenerationSettings
from jaxformers.runners.inputs import Batch, Input, in_chunks, types_of
from jaxformers.runners.progress import progress
from jaxformers.runners.runner import Runner
from jaxformers.text.chat import Messages, is_conversation
from jaxformers.text.tokenizer import Tokenizer, codec_of

Prompt = Input | Messages

# A call of the loop costs about a millisecond, so a stream takes as many steps at once as last this long.
_STREAM_SECONDS = 0.02


@dataclass(frozen=True)
class Generation:
    """A prompt's continuation.

    `token_ids` end with the end token, or the token that completed a stop string, if there was one; `text`
    leaves both out, and is None without a tokenizer. `score` is the sum of the tokens' log-probabilities
    under the model, or for beam search the length-penalised score that ranked it. `logprobs` has an entry for each
    token, if that option was given.

    >>> result = jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=1)
    >>> result.text, result.token_ids, result.finish_reason
    (' four', [1440], 'length')
    """

    text: str | None
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length", "window"]
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class Attribution:
    """A control code's share (`score`) of the probability that all codes together give a text."""

    control_code: str
    score: float
    log_probability: float


class Generator(Runner):
    """Generates and scores text with a causal language model or an encoder-decoder.

    >>> jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=3).text
    ' four, five'
    """

    _head = "causal-lm"
    _cuts_nothing = True

    def __init__(
        self,
        source_or_model: Source | Model,
        *,
        tokenizer: Tokenizer | Source | None = None,
        dtype: str | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        generation_config: bool | None = None,
    ) -> None:
        """`generation_config` says whether the checkpoint's settings are the defaults. None is True, but for GPT-2
        and CTRL, which then warn of what they leave out."""
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        self._settings = GenerationSettings(self._model.config, generation_config)
        self._prefixes = Prefixes()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | Batch,
        *,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        **options: Any,
    ) -> Any:
        """A `Generation` for each prompt, or a list of them with `num_return_sequences` above 1.

        A prompt is a text, a list of messages, or a list of ids with no padding. For padded ids, pass the
        tokenizer's whole result.

        The options have transformers' names and meanings: max_new_tokens (64), min_new_tokens, do_sample,
        temperature, top_k (50), top_p, min_p, num_beams, num_return_sequences, length_penalty, early_stopping,
        repetition_penalty, no_repeat_ngram_size, suppress_tokens, bad_words_ids, sequence_bias, eos_token_id,
        forced_bos_token_id, forced_eos_token_id and stop_strings. presence_penalty and frequency_penalty are
        OpenAI's. `seed` makes sampling repeatable, and `logprobs=n` reports each token with its n likeliest rivals.

        Args:
            control_code: Goes before each of CTRL's prompts.
            replace: Changes activations at every step, as in `jf.inspection.probe`.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.generate("One, two, three,", max_new_tokens=3).text
        ' four, five'
        """
        inputs, single = self._prompts(prompts)
        job = self._job(self._settings.options(options), replace)
        results = []
        for prompt, found in zip(inputs, self._continue(job, self._prompt_ids(inputs, control_code)), strict=True):
            several = [self._describe(prompt, one, job.options) for one in found]
            results.append(several if job.options.num_return_sequences > 1 else several[0])
        return results[0] if single else results

    def stream(
        self,
        prompt: Prompt | Batch,
        *,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """The text of `generate`, piece by piece. Computing stops when you stop reading.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> list(generator.stream("One, two, three,", max_new_tokens=3))
        [' four', ',', ' five']
        """
        parsed = self._settings.options({"num_return_sequences": 1} | options)
        if (options.get("num_beams") or 1) > 1 or parsed.num_return_sequences > 1:
            raise InputError("stream gives one text as it grows, so num_beams and num_return_sequences must be 1.")
        if parsed.logprobs is not None:
            raise InputError("stream gives only text. For logprobs, use generate.")
        job, prompt = self._job(parsed, replace), self._only(prompt, "stream")
        transcript = self._transcript(prompt, parsed)
        (ids,) = self._prompt_ids([prompt], control_code)
        request = self._request(ids, 0, 0)
        # The checkpoint's own beams settle on a text only at their end.
        comes_whole = not self._has_room(request.prompt, parsed) or parsed.num_beams > 1

        def pieces() -> Iterator[str]:
            if not comes_whole:
                yield from _pieces(job, request, transcript)
            elif text := transcript.add(self._continue(job, [ids])[0][0].token_ids, final=True):
                yield text

        return pieces()

    def score(self, texts: Prompt | Iterable[Prompt] | Batch, targets: Input | Iterable[Input] | None = None) -> Any:
        """For each text, an array with the log-probability of each token after the first.

        With `targets`, that of each token of a text's target, as what follows the text. Several targets may share
        one text. An encoder-decoder needs targets, and scores their special tokens too.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.score("The cat sat.").shape, generator.score("The cat", " sat.").shape
        ((3,), (2,))
        """
        inputs, single = self._prompts(texts)
        self._refuse_far_too_long(inputs)
        if targets is None:
            scores = list(self._scores(self._without_messages(inputs, add_generation_prompt=False)))
            return scores[0] if single else scores
        endings, single_target = self._inputs(targets)
        self._refuse_far_too_long(endings)
        inputs = inputs * len(endings) if single else inputs
        if len(endings) != len(inputs):
            raise InputError(f"There are {len(inputs)} texts but {len(endings)} targets. Give one for each text.")
        prompts = self._prompt_ids(inputs, None)
        if self._model.decoder is not None:
            scores = self._answer_scores(prompts, endings)
            return scores[0] if single and single_target else scores
        ends = map(self._target_ids, inputs, endings, prompts)
        rows = [[*ids, *end] for ids, end in zip(prompts, ends, strict=True)]
        scores = [row[len(ids) - 1 :] for ids, row in zip(prompts, self._scores(rows), strict=True)]
        return scores[0] if single and single_target else scores

    def perplexity(self, text: Prompt | Batch, *, window: int | None = None, stride: int | None = None) -> float:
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
        (ids,), _ = self._to_ids(self._without_messages([self._only(text, "perplexity")], add_generation_prompt=False))
        if len(ids) < 2:
            raise InputError("The text has fewer than 2 tokens, so nothing in it can be scored.")
        spans = list(sliding_windows(len(ids), window, stride))
        scores = self._scores(ids[start:end] for start, end, _ in spans)
        total = sum(float(row[-fresh:].sum(dtype=np.float64)) for (*_, fresh), row in zip(spans, scores, strict=True))
        return math.exp(-total / (len(ids) - 1))

    def attribute(self, text: Input) -> list[Attribution]:
        """CTRL's source attribution: the control codes, ranked by how likely each makes `text`."""
        codes = self._control_codes("attribute")
        inputs = self._without_messages([self._only(text, "attribute")], add_generation_prompt=False)
        self._refuse_far_too_long(inputs)
        (ids,), _ = self._to_ids(inputs)
        if not len(ids):
            raise InputError("The text is empty. attribute needs at least 1 token.")
        totals = np.array([row.sum(dtype=np.float64) for row in self._scores([code, *ids] for code in codes.values())])
        shares = np.exp(totals - np.logaddexp.reduce(totals))
        ranked = map(Attribution, codes, shares.tolist(), totals.tolist())
        return sorted(ranked, key=lambda source: -source.log_probability)

    def _scores(self, inputs: Iterable[Input]) -> Iterator[Float[np.ndarray, " length-1"]]:
        if self._model.decoder is not None:
            raise InputError("An encoder-decoder scores a target given its source. Use score(texts, targets).")
        config, program = self._model.config, functools.partial(next_token_scores, self._flat)
        inputs = list(inputs)
        with progress(len(inputs)) as advance:
            for chunk in in_chunks(inputs):
                rows = make_rows(config, self._to_ids(chunk)[0])
                yield from (row[:-1] for row in self._run_rows(program, rows, per_token=True, advance=advance))

    def _answer_scores(self, sources: list[list[int]], targets: list[Input]) -> list[Float[np.ndarray, " length"]]:
        def ids_of(target: Input) -> Sequence[int]:
            if not isinstance(target, str):
                return target
            return codec_of(self._require_tokenizer()).for_targets.encode_rows([target]).ids[0]

        config = self._model.config
        with own_mesh(self._model):
            return target_scores(
                self._flat, config, make_rows(config, sources), make_rows(config, list(map(ids_of, targets)))
            )

    def _job(self, options: Options, replace: Mapping[str, Replacement] | None) -> Job:
        with own_mesh(self._model):
            stops = build_stops(options.stop_strings, self._spellings) if options.stop_strings else None
            editor = None if replace in (None, {}) else Editor(self._model, self._activation_widths, replace)
            return Job(self._model, self._flat, options, make_rules(options, stops), self._prefixes, editor)

    def _request(self, ids: list[int], number: int, sample: int) -> Request:
        start = self._model.config.decoder_start_token_id
        return Request(ids, number, sample) if start is None else Request([start], number, sample, source=ids)

    def _has_room(self, prompt: Sequence[int], options: Options) -> bool:
        if len(prompt) >= options.max_length:
            raise InputError(
                f"A prompt has {len(prompt)} tokens, but the checkpoint's generation_config ends a text at "
                f"max_length={options.max_length}. Give max_new_tokens."
            )
        return len(prompt) < self._model.config.max_length

    def _continue(self, job: Job, prompts: list[list[int]]) -> list[list[Continuation]]:
        options, wanted = job.options, job.options.num_return_sequences
        requests = [
            self._request(prompt, index, sample)
            for index, prompt in enumerate(prompts)
            for sample in range(wanted if options.mode == "sample" else 1)
        ]
        requests = [request for request in requests if self._has_room(request.prompt, options)]
        found: list[list[Continuation]] = [[] for _ in prompts]
        with progress(len(requests)) as advance:
            for group in group_requests(requests, options, self._model):
                decoding = Decoding(job, group)
                decoding.complete()
                for request, continuations in zip(group, decoding.results(), strict=True):
                    found[request.number] += continuations[:wanted]
                decoding.finish()
                advance(len(group))
        no_room = [Continuation([], 0.0, "window", None if options.logprobs is None else [])] * wanted
        return [several or no_room for several in found]

    def _describe(self, prompt: Prompt, continuation: Continuation, options: Options) -> Generation:
        ids = continuation.token_ids
        text = None if self.tokenizer is None else self._transcript(prompt, options).add(ids, final=True)
        return Generation(text, *continuation)

    def _prompts(self, given: Any) -> tuple[list[Any], bool]:
        """Like `_inputs`, but a list of messages is one prompt."""
        given = list(given) if isinstance(given, Iterator) else given
        return ([given], True) if is_conversation(given) else self._inputs(given)

    def _without_messages(self, inputs: Sequence[Any], add_generation_prompt: bool) -> list[Input]:
        def ids_of(messages: Messages) -> list[int]:
            self._refuse_far_too_long([message.get("content") for message in messages if isinstance(message, Mapping)])
            return codec_of(self._require_tokenizer()).encode_chat(messages, add_generation_prompt)

        return [ids_of(item) if is_conversation(item) else item for item in inputs]

    def _target_ids(self, prompt: Prompt, target: Input, prompt_ids: list[int]) -> Sequence[int]:
        if not isinstance(target, str):
            return target
        tokenizer = self._require_tokenizer()
        if isinstance(prompt, str):
            # Encoded alone, a target could gain the space that some vocabularies put before a text.
            whole = tokenizer.encode(prompt + target)
            if whole[: len(prompt_ids)] == prompt_ids:
                return whole[len(prompt_ids) :]
        return tokenizer.encode(target, add_special_tokens=False)

    def _prompt_ids(self, inputs: Sequence[Prompt], control_code: str | None) -> list[list[int]]:
        config = self._model.config
        self._refuse_far_too_long(inputs)
        rows, _ = self._to_ids(self._without_messages(inputs, add_generation_prompt=True))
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

    @functools.cached_property
    def _activation_widths(self) -> dict[str, tuple[int, ...]]:
        return activation_widths(self._model)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings.of(
            list(map(codec_of(self._require_tokenizer()).spelling, range(self._model.config.vocab_size)))
        )

    def _transcript(self, prompt: Prompt, options: Options) -> Transcript:
        if self._model.decoder is not None:
            return Answer(self._require_tokenizer(), options.eos_token_id, options.stop_strings)
        begins_text = is_conversation(prompt) or not len(prompt)
        return Transcript(self._require_tokenizer(), options.eos_token_id, options.stop_strings, begins_text)

    def _only(self, text: Prompt | Batch, method: str) -> Any:
        inputs, single = self._prompts(text)
        if not single and not (isinstance(text, Mapping) and len(inputs) == 1):
            raise InputError(f"{method} takes one text, or one list of token ids, but got a list of {len(inputs)}.")
        return inputs[0]

    def _to_ids(self, inputs: Sequence[Any], max_length: int | None = None) -> tuple[list[Any], int]:
        if types_of(inputs) is not None:
            raise InputError("A Generator takes no token_type_ids other than 0. Call the model itself for those.")
        return super()._to_ids(inputs, max_length)


def _pieces(job: Job, request: Request, transcript: Transcript) -> Iterator[str]:
    decoding = Decoding(job, [request], streams=True)
    told, steps = 0, 1
    try:
        tokens = decoding.results()[0][0].token_ids
        while not decoding.done:
            yield from filter(None, (transcript.add([token], final=False) for token in tokens[told:]))
            told, start = len(tokens), time.perf_counter()
            decoding.advance(steps)
            tokens = decoding.results()[0][0].token_ids
            steps = math.ceil(steps * _STREAM_SECONDS / (time.perf_counter() - start))
    finally:  # A reply that its reader cut short is still the start of the next prompt.
        decoding.finish()
    yield from filter(None, [transcript.add(tokens[told:], final=True)])
