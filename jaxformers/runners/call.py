"""One call of `generate`: from its arguments to a job for the engine, and from the job's tokens to its results."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxformers.batching.rows import make_rows
from jaxformers.decoding.edits import Editor
from jaxformers.decoding.options import EXTRAS, Options
from jaxformers.decoding.processors import checked_processors
from jaxformers.decoding.reader import Reader
from jaxformers.decoding.requests import Continuation, Job, Request
from jaxformers.decoding.transcript import Answer, Transcript, WholeAnswer
from jaxformers.errors import InputError
from jaxformers.models.placement import own_mesh
from jaxformers.replies.forms import Thought
from jaxformers.replies.parser import Expected, Parser
from jaxformers.runners.capture import Capture
from jaxformers.runners.generation import Generation
from jaxformers.runners.generation_settings import call_options
from jaxformers.runners.inputs import one_or_many
from jaxformers.runners.prompted import Prompt
from jaxformers.runners.structure import Structure
from jaxformers.text.messages import checked_messages, is_conversation, text_of
from jaxformers.text.tokenizer import codec_of

if TYPE_CHECKING:
    from jaxformers.runners.generator import Generator

_FOR_CHATS = ("tools", "chat_template_kwargs")


class _Opening(NamedTuple):
    """What a prompt means for reading its results."""

    request: Request
    begins_text: bool
    expected: Expected | None


class Call:
    def __init__(
        self, generator: "Generator", prompts: list[Prompt], given: Mapping[str, Any], *, may_be_cut: bool = False
    ) -> None:
        """With `may_be_cut`, the length is only a ceiling, and gives way to the cache's budget."""
        self._generator = generator = generator._in_languages(given.get("src_lang"), given.get("tgt_lang"))
        self.engine, model = generator._engine, generator._model
        extras = {name: value for name, value in given.items() if name in EXTRAS and value is not None}
        own = {name: value for name, value in given.items() if name not in EXTRAS}
        options = call_options(own, model.config, generator.tokenizer, generator._follows_settings)
        options = self._with_target_language(options, prompts, given)
        self._structure = Structure(extras, generator._require_speech)
        options = dataclasses.replace(
            options, suppress_tokens=(*options.suppress_tokens, *self._structure.banned_tokens())
        )
        self.job = job = Job(
            options, cache_salt=checked_salt(extras.get("cache_salt")), is_cancelled=generator._client.is_gone
        )
        job.processors = checked_processors(extras.get("logits_processor"))
        if options.stop_strings:
            if self._rewrites_text:
                raise InputError(
                    "stop_strings cannot be sought, since this tokenizer's rules rewrite the decoded text."
                )
            job.spelling = codec_of(generator._require_tokenizer()).spelling
        if (replace := extras.get("replace")) not in (None, {}):
            with own_mesh(model):
                job.editor = Editor(model, generator._activation_widths(), replace)
        self._capture = Capture(model, extras["capture"], replace) if "capture" in extras else None

        if not all(map(is_conversation, prompts)) and (name := next(filter(extras.get, _FOR_CHATS), None)):
            raise InputError(f"{name} is for a chat template, but a prompt is no list of messages. Give messages.")
        continues = extras.get("continue_final_message")
        rows = generator._prompt_ids(prompts, extras.get("control_code"), continues, self._structure.variables)
        beginnings = self._beginnings(extras.get("decoder_input_ids"), len(prompts))
        self._openings = [
            self._add(prompt, ids, begun, continues, may_be_cut)
            for prompt, ids, begun in zip(prompts, rows, beginnings, strict=True)
        ]
        if not prompts:  # The commands check their options with such a call.
            self._structure.guides("over", begins_text=False)

    def _with_target_language(self, options: Options, prompts: list[Prompt], given: Mapping[str, Any]) -> Options:
        """Its token comes first. Without one, the model would pick a language of its own."""
        tokenizer = self._generator.tokenizer
        if tokenizer is None or (languages := codec_of(tokenizer).languages) is None:
            return options
        if given.get("tgt_lang") is None:
            is_settled = options.forced_bos_token_id is not None or given.get("decoder_input_ids") is not None
            if is_settled or not any(isinstance(prompt, str) for prompt in prompts):
                return options
        elif given.get("forced_bos_token_id") is not None:
            raise InputError("Give either tgt_lang or forced_bos_token_id.")
        if languages.target is None:
            some = ", ".join(list(languages.ids)[:3])
            raise InputError(
                f"This model translates into {len(languages.ids)} languages. Give tgt_lang, such as {some}."
            )
        return dataclasses.replace(options, forced_bos_token_id=languages.ids[languages.target])

    def _beginnings(self, given: Any, count: int) -> list[list[int]]:
        """What an encoder-decoder's text for each prompt holds after its start token."""
        generator, config = self._generator, self._generator._model.config
        if given is None:
            return [[]] * count
        if config.decoder_start_token_id is None:
            raise InputError("decoder_input_ids is for an encoder-decoder. For this model, put them in the prompt.")
        items, single = one_or_many(given)
        if items and not single and len(items) != count:
            raise InputError(
                f"There are {count} prompts but {len(items)} decoder_input_ids. Give one for each, or one for all."
            )

        def ids_of(item: Any) -> list[int]:
            if isinstance(item, str):
                codec = codec_of(generator._require_tokenizer()).for_targets
                if (languages := codec.languages) is not None:
                    if languages.target is None:
                        raise InputError("A text as decoder_input_ids needs its language. Give tgt_lang.")
                    return [languages.ids[languages.target], *codec.bare_ids([item])[0]]
                ids = codec.encode_rows([item]).ids[0]
                return ids[: -1 if ids[-1:] == [codec.conventions.role_ids.get("eos")] else None]
            ids = make_rows(config, [item]).ids.tolist()
            return ids[ids[:1] == [config.decoder_start_token_id] :]

        rows = list(map(ids_of, items)) or [[]]
        if (longest := max(map(len, rows))) >= config.max_length:
            raise InputError(
                f"decoder_input_ids has {longest} tokens, but the window is {config.max_length}. Shorten it."
            )
        return rows if len(rows) == count else rows * count

    def _add(self, prompt: Any, ids: list[int], begun: list[int], continues: bool | None, may_be_cut: bool) -> _Opening:
        generator, structure, options = self._generator, self._structure, self.job.options
        is_chat, has_source = is_conversation(prompt), generator._model.decoder is not None
        requests = self.job.add(
            generator._model.config, ids, begun=begun, is_reply=is_chat or structure.has_value, may_be_cut=may_be_cut
        )
        begins_text, continued, expected = not len(prompt), "", None
        thought: Thought = "over"
        if has_source:
            special = codec_of(generator.tokenizer).special_ids if generator.tokenizer else ()
            begins_text = all(token in special for token in begun)
        elif is_chat:
            goes_on = generator._continues(prompt, continues)
            continued = text_of(checked_messages(prompt[-1:])[0].get("content")) if goes_on else ""
            begins_text = not continued
        if is_chat and not structure.is_plain():
            speech = generator._require_speech()
            text = "" if has_source else speech.codec.pipeline.decode(ids)
            thought = speech.form.thought(text, continued)
            expected = structure.expected(text, thought)
        if guide := structure.guides(thought, begins_text):
            for request in requests:
                is_first_forced = options.forced_bos_token_id is not None and len(request.prompt) == 1
                request.guide = guide(len(request.prompt) + is_first_forced, options.eos_token_id)
        return _Opening(requests[0], begins_text, expected)

    @property
    def _rewrites_text(self) -> bool:
        tokenizer = self._generator.tokenizer
        return tokenizer is not None and codec_of(tokenizer).pipeline.backend.rewrites_text

    def reader(self, number: int) -> Reader:
        """A new one, for a result of that prompt."""
        tokenizer, options = self._generator._require_tokenizer(), self.job.options
        codec, ends, (_, begins_text, expected) = codec_of(tokenizer), options.eos_token_id, self._openings[number]
        transcript = Transcript(tokenizer, ends, options.stop_strings, begins_text)
        if self._rewrites_text:
            transcript = WholeAnswer(tokenizer, ends)
        elif self._generator._model.decoder is not None and expected is None:
            transcript = Answer(
                tokenizer, ends, options.stop_strings, begins_text, tidies=not self._structure.has_value
            )
        if expected is None:
            return Reader(transcript)
        controls = {id: token for token, id in codec.chats.control_ids.items()}
        return Reader(
            transcript, Parser(expected), controls, {id: codec.spelling(id).decode(errors="replace") for id in ends}
        )

    def results(self) -> list[list[Generation]]:
        """For each prompt, once the job is over."""
        return [[self._described(number, one) for one in own] for number, own in enumerate(self.job.results())]

    def _described(self, number: int, found: Continuation) -> Generation:
        request = self._openings[number].request
        activations = None if self._capture is None else self._capture.of(request, found.token_ids)
        if self._generator.tokenizer is None:
            return Generation(None, *found, activations=activations)
        reader = self.reader(number)
        parts = reader.add(found.token_ids, found.finish_reason)
        is_whole = found.finish_reason == "stop"
        is_value = is_whole and not parts.tool_calls and not reader.transcript.has_stopped
        return Generation(
            parts.text,
            found.token_ids,
            found.score,
            "tool_calls" if is_whole and parts.tool_calls else found.finish_reason,
            found.logprobs,
            parts.reasoning or None,
            parts.tool_calls,
            self._structure.parsed(parts.text) if is_value else None,
            activations,
        )


def checked_salt(salt: Any) -> str:
    if salt is not None and not (isinstance(salt, str) and salt):
        raise InputError("cache_salt must be a text that is not empty, or None.")
    return salt or ""
