"""Continuing text with a language model."""

import functools
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax.sharding import Mesh

from jaxformers.checkpoints.reading.loading import with_dtype
from jaxformers.decoding.assistant import Assistant
from jaxformers.decoding.drafts import Drafter, Forced, PromptLookup
from jaxformers.decoding.edits import activation_widths
from jaxformers.decoding.engine import Engine
from jaxformers.decoding.logprobs import TokenLogprob
from jaxformers.decoding.options import Options
from jaxformers.decoding.requests import Job, Request
from jaxformers.decoding.streaming import Detokenizer, Piece
from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.models.model import Model
from jaxformers.models.replacements import Replacement
from jaxformers.models.weights import check_model
from jaxformers.replies.parser import Parts
from jaxformers.runners.call import Call, checked_salt
from jaxformers.runners.generation import Generation
from jaxformers.runners.inputs import Batch
from jaxformers.runners.prompted import Prompt
from jaxformers.runners.runner import WARM_TOKENS
from jaxformers.runners.scorer import Scorer
from jaxformers.runners.structure import Speech
from jaxformers.text.tokenizer import Tokenizer, codec_of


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
        self._budget = None if cache_mb is None else check_integer("cache_mb", cache_mb, 1) * 10**6
        super().__init__(
            source_or_model, tokenizer=tokenizer, dtype=dtype, mesh=mesh, revision=revision, max_length=max_length
        )
        self._dtype, self._prompt_lookup, self._assistant = dtype, prompt_lookup, None
        if assistant_model is not None:
            own_dtype = None if isinstance(assistant_model, Model) else dtype
            self._assistant = Generator(assistant_model, dtype=own_dtype, cache_mb=cache_mb, prompt_lookup=False)
            _check_assistant(self._assistant, self)
        vocab = self._model.config.vocab_size
        self._speech = None if self._tokenizer is None else Speech(codec_of(self._tokenizer), vocab)
        self._start_engine()

    @property
    def model(self) -> Model:
        """The model that runs, in the runner's dtype and on its mesh.

        Assign one with other weights, as after a training step. With the same shapes, nothing compiles.
        """
        return self._whole_model

    @model.setter
    def model(self, model: Model) -> None:
        check_model(model)
        self._check_head(model, "This model")
        for name in ("model_type", "vocab_size", "max_length"):
            if (new := getattr(model.config, name)) != (old := getattr(self.model.config, name)):
                raise InputError(
                    f"This model's {name} is {new!r}, but the Generator's is {old!r}. Make a new Generator."
                )
        self._use(with_dtype(model, self._dtype, lambda: self.tokenizer), self._model.mesh)
        self._start_engine()

    def _start_engine(self) -> None:
        """With no pages, since other weights give other keys. Calls that are running keep the engine that they have."""
        drafters: list[Drafter] = [Forced(), *[PromptLookup()] * self._prompt_lookup]
        if self._assistant is not None:
            drafters.append(Assistant(self._assistant._engine, self._assistant._model, self._model))
        self._engine: Engine = Engine(self._model, self._flat, self._budget, drafters)
        self._activation_widths = functools.cache(functools.partial(activation_widths, self._model))

    def _require_speech(self) -> Speech:
        self._require_tokenizer()
        assert self._speech is not None
        return self._speech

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

        One of `json_schema` (a dict or a pydantic class), `regex`, `choices` and `grammar` (in Lark's form) constrains
        the text. A chat takes `tools` (functions or schemas), `tool_choice` ("auto", "none", "required" or a name),
        `parallel_tool_calls`, and `chat_template_kwargs` such as `{"enable_thinking": False}`.

        `logits_processor` is a function `(token_ids, logits) -> logits` in NumPy, or a list of them. `capture` names
        activations to return. An encoder-decoder continues `decoder_input_ids`: ids or a text.
        NLLB and M2M-100 translate from `src_lang` into `tgt_lang`.

        Unless you or the checkpoint set a length, a chat's reply, a constrained text and an encoder-decoder's text
        run to their end, and any other text gains up to 64 tokens.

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
        options |= {"continue_final_message": continue_final_message, "control_code": control_code}
        call = Call(self, inputs, options | {"replace": replace, "cache_salt": cache_salt})
        job = call.job
        with self._progress(len(job.requests)) as advance:
            job.on_progress = lambda request: request.results is not None and advance(1)
            call.engine.run(job)
        results = call.results()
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

        At its end it returns the `Generation`, as the value of `yield from`. Only that has the reasoning and
        the tool calls.

        >>> generator = jf.Generator("distilbert/distilgpt2")
        >>> list(generator.stream("One, two, three,", max_new_tokens=3))
        [' four', ',', ' five']
        """
        options |= {"continue_final_message": continue_final_message, "control_code": control_code}
        return stream_parts(
            self, prompt, options | {"replace": replace, "cache_salt": cache_salt}, lambda parts: parts.text
        )

    def warm_up(self) -> None:
        """Compile now what `generate` and `stream` will run, for any lengths, options and number of callers.

        >>> generator = jf.Generator("distilbert/distilgpt2", max_length=16, cache_mb=1)
        >>> generator.warm_up()
        """
        self._compile(self._engine.preparations(longest_source=WARM_TOKENS))
        if self._assistant is not None:
            self._assistant.warm_up()
        if self._speech is not None and self._speech.vocabulary.is_usable:
            self._speech.vocabulary.tokenizer()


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


def stream_parts(
    generator: Generator, prompt: Prompt | Batch, options: Mapping[str, Any], shown: Callable[[Parts], str]
) -> abc.Generator[str, None, Generation]:
    """`stream`, with what is `shown` of each token's parts."""
    call = Call(generator, [generator._only(prompt, "stream")], {"num_return_sequences": 1, **options})
    job, detokenizer = call.job, Detokenizer(call.reader)
    if (options.get("num_beams") or 1) > 1 or job.options.num_return_sequences > 1:
        raise InputError("stream gives one text as it grows, so num_beams and num_return_sequences must be 1.")
    if job.options.logprobs is not None:
        raise InputError("stream gives only text. For logprobs, use generate.")
    generator._require_tokenizer()
    (request,), job.streams = job.requests, True

    def pieces() -> abc.Generator[str, None, Generation]:
        with call.engine.running(job) as wait:
            is_last = False
            while not is_last:
                wait(lambda: detokenizer.has_news(request))
                is_last = job.is_over and job.error is None
                yield from filter(None, (shown(piece.parts) for piece in detokenizer.pieces(request, by_token=True)))
        return call.results()[0][0]

    return pieces()


def generate_for_protocol(
    generator: Generator,
    prompts: list[Prompt],
    options: Mapping[str, Any],
    *,
    may_be_cut: bool,
    on_piece: Callable[[Piece], object] | None,
) -> list[list[Generation]]:
    """Each prompt's results. With `may_be_cut`, the length is only a ceiling, and gives way to the cache's budget."""
    call = Call(generator, prompts, options, may_be_cut=may_be_cut)
    job, detokenizer = call.job, Detokenizer(call.reader)
    generator._client.on_read([len(one.source or one.prompt) for one in job.requests if one.sample == 0])

    def tell(request: Request) -> None:
        if on_piece is not None:
            for piece in detokenizer.pieces(request, by_token=False):
                on_piece(piece)

    job.on_progress, job.streams = tell, on_piece is not None
    call.engine.run(job)
    for request in job.requests:  # Another caller's Ctrl-C may have cut a step short of telling.
        tell(request)
    return call.results()


def prompt_logprobs(
    generator: Generator, prompts: list[Any], alternatives: int, cache_salt: str | None
) -> list[list[TokenLogprob]]:
    """What `score` gives with `logprobs`, but from the engine: it compiles nothing, and leaves the prompts' pages."""
    generator._refuse_encoder_decoder()
    job = Job(Options(logprobs=alternatives), cache_salt=checked_salt(cache_salt), scores_prompts=True)
    job.is_cancelled = generator._client.is_gone
    for ids in generator._prompt_ids(prompts):
        job.add(generator._model.config, ids)
    generator._engine.run(job)
    return [found.logprobs or [] for (found,) in job.results()]
