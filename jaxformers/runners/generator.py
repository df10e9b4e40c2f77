"""Continuing text with a language model."""

import contextlib
import dataclasses
import functools
from collections import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jax.sharding import Mesh

from jaxformers.batching.calls import current_call
from jaxformers.decoding.edits import Editor, activation_widths
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.jobs import Continuation, Job
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.prefixes import Prefixes
from jaxformers.decoding.stopping import Spellings
from jaxformers.decoding.teller import Teller
from jaxformers.decoding.transcript import Answer, Transcript, WholeAnswer
from jaxformers.decoding.turns import SharedEngine
from jaxformers.decoding.warming import warm_up
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.models.replacements import Replacement
from jaxformers.runners.generation_settings import call_options
from jaxformers.runners.inputs import Batch
from jaxformers.runners.progress import progress
from jaxformers.runners.prompted import Prompt
from jaxformers.runners.runner import WARM_TOKENS
from jaxformers.runners.scorer import Scorer
from jaxformers.text.chat import is_conversation
from jaxformers.text.tokenizer import Tokenizer, codec_of


@dataclass(frozen=True)
class Generation:
    """A prompt's continuation.

    `token_ids` end with the end token, or the token that completed a stop string, if there was one; `text`
    leaves both out, and is None without a tokenizer. `score` is the sum of the tokens' log-probabilities
    under the model, or for beam search the length-penalised score that ranked it. `logprobs` has an entry for each
    token, if that option was given. `finish_reason` is "length" if the text was cut, by a length or by the window.

    >>> result = jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=1)
    >>> result.text, result.token_ids, result.finish_reason
    (' four', [1440], 'length')
    """

    text: str | None
    token_ids: list[int]
    score: float
    finish_reason: Literal["stop", "length"]
    logprobs: list[TokenLogprob] | None = None


class Generator(Scorer):
    """Generates and scores text with a causal language model or an encoder-decoder.

    >>> jf.Generator("distilbert/distilgpt2").generate("One, two, three,", max_new_tokens=3).text
    ' four, five'
    """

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
        cache_mb: int | None = None,
    ) -> None:
        """The checkpoint's settings are the defaults unless `generation_config` is False.

        `cache_mb` is the budget for the running texts' cache.
        """
        check_choice("generation_config", generation_config, (None, True, False))
        self._follows_settings = generation_config is not False
        self._budget = None if cache_mb is None else check_integer("cache_mb", cache_mb, 1) * 10**6
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        self._prefixes = Prefixes()
        self._shared = self._new_engine(beams=1)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | Batch,
        *,
        continue_final_message: bool | None = None,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        **options: Any,
    ) -> Any:
        """A `Generation` for each prompt, or a list of them with `num_return_sequences` above 1.

        A prompt is a text, a list of messages, or a list of ids with no padding. For padded ids, pass the
        tokenizer's whole result.

        The options have transformers' names and meanings: max_new_tokens, min_new_tokens, do_sample,
        temperature, top_k (50), top_p, min_p, num_beams, num_return_sequences, length_penalty, early_stopping,
        repetition_penalty, no_repeat_ngram_size, suppress_tokens, bad_words_ids, sequence_bias, eos_token_id,
        forced_bos_token_id, forced_eos_token_id and stop_strings. presence_penalty and frequency_penalty are
        OpenAI's. `seed` makes sampling repeatable, and `logprobs=n` reports each token with its n likeliest rivals.

        Unless you or the checkpoint set a length, a chat's reply or an encoder-decoder's text runs to its end, and any
        other text gains up to 64 tokens.

        Args:
            continue_final_message: Whether a chat's last message goes on. By default it does if it is the assistant's.
            control_code: Goes before each of CTRL's prompts.
            replace: Changes activations at every step, as in `jf.inspection.probe`.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.generate("One, two, three,", max_new_tokens=3).text
        ' four, five'
        """
        inputs, single = self._prompts(prompts)
        parsed, call = self._options(options), current_call()
        ids = self._prompt_ids(inputs, control_code, continue_final_message)
        transcript = functools.partial(self._transcript, options=parsed, continues=continue_final_message)
        on_piece = None if call is None else call.on_piece
        job = self._job(ids, inputs, parsed, replace, streams=on_piece is not None)
        teller = Teller(lambda number: transcript(inputs[number]), by_token=False)
        if call is not None:
            call.tokens_read += sum(map(len, ids))
        with progress(len(job.requests)) as advance, contextlib.closing(self._engine_for(job).follow(job)) as changes:
            for request in changes:
                if on_piece is None:
                    advance(1)
                    continue
                for piece in teller.news_of(request):
                    on_piece(piece)
        results = []
        for prompt, found in zip(inputs, job.results(), strict=True):
            several = [_described(one, transcript(prompt) if self.tokenizer else None) for one in found]
            results.append(several if parsed.num_return_sequences > 1 else several[0])
        return results[0] if single else results

    def stream(
        self,
        prompt: Prompt | Batch,
        *,
        continue_final_message: bool | None = None,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        **options: Any,
    ) -> abc.Generator[str, None, Generation]:
        """The text of `generate`, piece by piece. Computing stops when you stop reading.

        At its end it returns the `Generation`, as the value of `yield from`.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> list(generator.stream("One, two, three,", max_new_tokens=3))
        [' four', ',', ' five']
        """
        parsed = self._options({"num_return_sequences": 1} | options)
        if (options.get("num_beams") or 1) > 1 or parsed.num_return_sequences > 1:
            raise InputError("stream gives one text as it grows, so num_beams and num_return_sequences must be 1.")
        if parsed.logprobs is not None:
            raise InputError("stream gives only text. For logprobs, use generate.")
        prompt = self._only(prompt, "stream")
        ids = self._prompt_ids([prompt], control_code, continue_final_message)
        growing, whole = (self._transcript(prompt, parsed, continue_final_message) for _ in range(2))
        job = self._job(ids, [prompt], parsed, replace, streams=True)

        def pieces() -> abc.Generator[str, None, Generation]:
            teller = Teller(lambda _: growing, by_token=True)
            with contextlib.closing(self._engine_for(job).follow(job)) as changes:
                for request in changes:
                    yield from (piece.text for piece in teller.news_of(request) if piece.text)
            return _described(job.results()[0][0], whole)

        return pieces()

    def warm_up(self) -> None:
        """Compile now what `generate` and `stream` will run, for texts of up to 2,048 tokens and any number of callers.

        >>> generator = jf.Generator("distilbert/distilgpt2", max_length=16, cache_mb=1)
        >>> generator.warm_up()
        """
        options = self._options({"max_new_tokens": 2, "min_new_tokens": 0})
        with own_mesh(self._model):
            spellings = None if self.tokenizer is None else self._spellings
        warm_up(self._shared.engine, dataclasses.replace(options, num_beams=1), WARM_TOKENS, spellings)
        if options.num_beams > 1:  # The checkpoint's own, of which only a lone short prompt is compiled.
            job = self._job([[0]], [[0]], options, None, streams=False)
            list(self._engine_for(job).follow(job))

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = call_options(given, self._model.config, self.tokenizer, self._follows_settings)
        if options.stop_strings and self._rewrites_text:
            raise InputError("stop_strings cannot be sought, since this tokenizer's rules rewrite the decoded text.")
        return options

    def _job(self, ids: list[list[int]], prompts: list[Any], options: Options, replace: Any, *, streams: bool) -> Job:
        with own_mesh(self._model):
            spellings = self._spellings if options.stop_strings else None
            editor = None if replace in (None, {}) else Editor(self._model, self._activation_widths, replace)
        config, is_chat = self._model.config, list(map(is_conversation, prompts))
        return Job(config, ids, options, is_chat=is_chat, editor=editor, spellings=spellings, streams=streams)

    def _engine_for(self, job: Job) -> SharedEngine:
        """Beams have another layout, and edits another program, so such a call has a batch to itself."""
        if job.options.num_beams == 1 and job.editor is None:
            return self._shared
        return self._new_engine(job.options.num_beams)

    def _new_engine(self, beams: int) -> SharedEngine:
        return SharedEngine(Engine(self._model, self._flat, self._prefixes, beams=beams, budget=self._budget))

    @property
    def _rewrites_text(self) -> bool:
        return self.tokenizer is not None and codec_of(self.tokenizer).pipeline.backend.rewrites_text

    @functools.cached_property
    def _activation_widths(self) -> dict[str, tuple[int, ...]]:
        return activation_widths(self._model)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        spell = codec_of(self._require_tokenizer()).spelling
        return Spellings.of(list(map(spell, range(self._model.config.vocab_size))))

    def _transcript(self, prompt: Prompt, options: Options, continues: bool | None) -> Transcript:
        tokenizer = self._require_tokenizer()
        if self._rewrites_text:
            return WholeAnswer(tokenizer, options.eos_token_id)
        if self._model.decoder is not None:
            return Answer(tokenizer, options.eos_token_id, options.stop_strings)
        begins_text = not len(prompt)
        if is_conversation(prompt):
            messages: Any = prompt
            begins_text = not (self._continues(messages, continues) and messages[-1]["content"])
        return Transcript(tokenizer, options.eos_token_id, options.stop_strings, begins_text)


def _described(continuation: Continuation, transcript: Transcript | None) -> Generation:
    text = None if transcript is None else transcript.add(continuation.token_ids, final=True)
    return Generation(text, *continuation)
