"""Continuing text with a language model."""

import functools
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jax.sharding import Mesh

from jaxformers.decoding.assistant import Assistant
from jaxformers.decoding.drafts import Drafter, PromptLookup
from jaxformers.decoding.edits import Editor, activation_widths
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Continuation, Job, Request
from jaxformers.decoding.streaming import Detokenizer, Piece
from jaxformers.decoding.transcript import Answer, Transcript, WholeAnswer
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.models.model import Model
from jaxformers.models.placement import own_mesh
from jaxformers.models.replacements import Replacement
from jaxformers.runners.generation_settings import call_options
from jaxformers.runners.inputs import Batch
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
        prompt_lookup: bool = True,
        assistant_model: Source | Model | None = None,
    ) -> None:
        """The checkpoint's settings are the defaults unless `generation_config` is False.

        `cache_mb` is the budget for the cache of keys and values. With `prompt_lookup`, tokens are guessed from the
        text so far, and with `assistant_model` by that smaller model. Guesses change the speed, and not the text.
        """
        check_choice("prompt_lookup", prompt_lookup, (True, False))
        check_choice("generation_config", generation_config, (None, True, False))
        self._follows_settings = generation_config is not False
        budget = None if cache_mb is None else check_integer("cache_mb", cache_mb, 1) * 10**6
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        drafters: list[Drafter] = [PromptLookup()] if prompt_lookup else []
        self._assistant = None
        if assistant_model is not None:
            own_dtype = None if isinstance(assistant_model, Model) else dtype
            self._assistant = Generator(assistant_model, dtype=own_dtype, cache_mb=cache_mb, prompt_lookup=False)
            _check_assistant(self._assistant, self)
            drafters.append(Assistant(self._assistant._engine, self._assistant._model, self._model))
        self._engine: Engine = Engine(self._model, self._flat, budget, drafters)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | Batch,
        *,
        continue_final_message: bool | None = None,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        cache_salt: str | None = None,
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
            cache_salt: Prompts share their cached prefixes only with those that have the same salt, or none.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> generator.generate("One, two, three,", max_new_tokens=3).text
        ' four, five'
        """
        inputs, single = self._prompts(prompts)
        job = self._job(inputs, self._options(options), continue_final_message, control_code, replace, cache_salt)
        with self._progress(len(job.requests)) as advance:
            job.on_progress = lambda request: request.results is not None and advance(1)
            self._engine.run(job)
        results = self._generations(job, inputs, continue_final_message)
        found: list[Any] = results if job.options.num_return_sequences > 1 else [several[0] for several in results]
        return found[0] if single else found

    def stream(
        self,
        prompt: Prompt | Batch,
        *,
        continue_final_message: bool | None = None,
        control_code: str | None = None,
        replace: Mapping[str, Replacement] | None = None,
        cache_salt: str | None = None,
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
        job = self._job([prompt], parsed, continue_final_message, control_code, replace, cache_salt)
        transcript, (request,) = self._transcript(prompt, parsed, continue_final_message), job.requests
        detokenizer, job.streams = Detokenizer(lambda _: transcript), True

        def pieces() -> abc.Generator[str, None, Generation]:
            with self._engine.running(job) as wait:
                is_last = False
                while not is_last:
                    wait(lambda: detokenizer.has_news(request))
                    is_last = job.is_over and job.error is None
                    yield from (piece.text for piece in detokenizer.pieces(request, by_token=True) if piece.text)
            return self._generations(job, [prompt], continue_final_message)[0][0]

        return pieces()

    def warm_up(self) -> None:
        """Compile now what `generate` and `stream` will run, for any lengths, options and number of callers.

        >>> generator = jf.Generator("distilbert/distilgpt2", max_length=16, cache_mb=1)
        >>> generator.warm_up()
        """
        self._compile(self._engine.preparations(longest_source=WARM_TOKENS))
        if self._assistant is not None:
            self._assistant.warm_up()

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = call_options(given, self._model.config, self.tokenizer, self._follows_settings)
        if options.stop_strings and self._rewrites_text:
            raise InputError("stop_strings cannot be sought, since this tokenizer's rules rewrite the decoded text.")
        return options

    def _job(
        self,
        prompts: list[Prompt],
        options: Options,
        continues: bool | None = None,
        control_code: str | None = None,
        replace: Any = None,
        cache_salt: str | None = None,
        *,
        may_be_cut: bool = False,
        scores_prompts: bool = False,
    ) -> Job:
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise InputError("cache_salt must be a text that is not empty, or None.")
        job = Job(
            options, cache_salt=cache_salt or "", scores_prompts=scores_prompts, is_cancelled=self._client.is_gone
        )
        for prompt, ids in zip(prompts, self._prompt_ids(prompts, control_code, continues), strict=True):
            job.add(self._model.config, ids, is_reply=is_conversation(prompt), may_be_cut=may_be_cut)
        if options.stop_strings:
            job.spelling = codec_of(self._require_tokenizer()).spelling
        if replace not in (None, {}):
            with own_mesh(self._model):
                job.editor = Editor(self._model, self._activation_widths, replace)
        return job

    def _generations(self, job: Job, prompts: list[Prompt], continues: bool | None) -> list[list[Generation]]:
        def described(prompt: Prompt, found: Continuation) -> Generation:
            if self.tokenizer is None:
                return Generation(None, *found)
            return Generation(self._transcript(prompt, job.options, continues).add(found.token_ids, final=True), *found)

        return [[described(prompt, one) for one in found] for prompt, found in zip(prompts, job.results(), strict=True)]

    @property
    def _rewrites_text(self) -> bool:
        return self.tokenizer is not None and codec_of(self.tokenizer).pipeline.backend.rewrites_text

    @functools.cached_property
    def _activation_widths(self) -> dict[str, tuple[int, ...]]:
        return activation_widths(self._model)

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


def _check_assistant(assistant: Generator, main: Generator) -> None:
    if assistant._model.decoder is not None or main._model.decoder is not None:
        raise InputError("assistant_model is for causal language models, and one of these two is an encoder-decoder.")
    if assistant._tokenizer is None or main._tokenizer is None:
        theirs, ours = (one._model.config.vocab_size for one in (assistant, main))
        is_same = theirs == ours
    else:  # Their tables may differ by spare rows.
        codecs = codec_of(assistant._tokenizer), codec_of(main._tokenizer)
        theirs, ours = assistant._tokenizer.vocab_size, main._tokenizer.vocab_size
        is_same = theirs == ours and all(codecs[0].spelling(id) == codecs[1].spelling(id) for id in range(ours))
    if not is_same:
        raise InputError(
            f"assistant_model has another vocabulary ({theirs:,} tokens) than the model ({ours:,}). "
            "Choose a smaller model with the same tokenizer."
        )


def generate_for_protocol(
    generator: Generator,
    prompts: list[Prompt],
    options: Mapping[str, Any],
    *,
    continue_final_message: bool | None,
    cache_salt: str | None,
    may_be_cut: bool,
    on_piece: Callable[[Piece], object] | None,
) -> list[list[Generation]]:
    """Each prompt's results. With `may_be_cut`, the length is only a ceiling, and gives way to the cache's budget."""
    continues, parsed = continue_final_message, generator._options(options)
    job = generator._job(prompts, parsed, continues, cache_salt=cache_salt, may_be_cut=may_be_cut)
    generator._client.on_read([len(one.source or one.prompt) for one in job.requests if one.sample == 0])
    detokenizer = Detokenizer(lambda number: generator._transcript(prompts[number], parsed, continues))

    def tell(request: Request) -> None:
        if on_piece is not None:
            for piece in detokenizer.pieces(request, by_token=False):
                on_piece(piece)

    job.on_progress, job.streams = tell, on_piece is not None
    generator._engine.run(job)
    for request in job.requests:  # Another caller's Ctrl-C may have cut a step short of telling.
        tell(request)
    return generator._generations(job, prompts, continues)


def prompt_logprobs(
    generator: Generator, prompts: list[Any], alternatives: int, cache_salt: str | None
) -> list[list[TokenLogprob]]:
    """What `score` gives with `logprobs`, but from the engine: it compiles nothing, and leaves the prompts' pages."""
    generator._refuse_encoder_decoder()
    job = generator._job(prompts, Options(logprobs=alternatives), cache_salt=cache_salt, scores_prompts=True)
    generator._engine.run(job)
    return [found.logprobs or [] for (found,) in job.results()]
