"""From what users give a language model (texts, messages, ids, control codes) to its ids."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from jaxformers.batching.rows import make_rows
from jaxformers.errors import InputError, check_choice
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.runners.control_codes import code_id, control_codes, warn_without_code
from jaxformers.runners.inputs import Batch, Input, types_of
from jaxformers.runners.runner import Runner
from jaxformers.text.messages import Messages, ends_in_reply, is_conversation
from jaxformers.text.tokenizer import codec_of, with_languages

Prompt = Input | Messages


class PromptedRunner(Runner):
    _head = "causal-lm"
    _cuts_nothing = True

    def _in_languages(self, source: str | None, target: str | None) -> Self:
        """A copy, which keeps this model even if another is assigned."""
        view = copy.copy(self)
        if source is not None or target is not None:
            view._tokenizer = with_languages(self._require_tokenizer(), source, target)
        return view

    def _prompts(self, given: Any) -> tuple[list[Any], bool]:
        """Like `_inputs`, but a list of messages is one prompt."""
        given = list(given) if isinstance(given, Iterator) else given
        return ([given], True) if is_conversation(given) else self._inputs(given)

    def _without_messages(
        self,
        inputs: Sequence[Any],
        add_generation_prompt: bool,
        continue_final_message: bool | None = False,
        variables: Mapping[str, Any] = {},
    ) -> list[Input]:
        def ids_of(messages: Messages) -> list[int]:
            self._refuse_far_too_long([message.get("content") for message in messages if isinstance(message, Mapping)])
            continues = self._continues(messages, continue_final_message)
            chats = codec_of(self._require_tokenizer()).chats
            return chats.encode(messages, add_generation_prompt, continues, variables).ids

        return [ids_of(item) if is_conversation(item) else item for item in inputs]

    def _continues(self, messages: Messages, continue_final_message: bool | None) -> bool:
        """Whether what comes next is more of the last message, rather than a new one."""
        if continue_final_message is None:
            return self._model.decoder is None and ends_in_reply(messages)
        return continue_final_message

    def _prompt_ids(
        self,
        inputs: Sequence[Prompt],
        control_code: str | None = None,
        continue_final_message: bool | None = None,
        variables: Mapping[str, Any] = {},
    ) -> list[list[int]]:
        check_choice("continue_final_message", continue_final_message, (None, True, False))
        config = self._model.config
        self._refuse_far_too_long(inputs)
        rows, _ = self._to_ids(self._without_messages(inputs, True, continue_final_message, variables))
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

    def _only(self, text: Prompt | Batch, method: str) -> Any:
        inputs, single = self._prompts(text)
        if not single and not (isinstance(text, Mapping) and len(inputs) == 1):
            raise InputError(f"{method} takes one text, or one list of token ids, but got a list of {len(inputs)}.")
        return inputs[0]

    def _to_ids(self, inputs: Sequence[Any], max_length: int | None = None) -> tuple[list[Any], int]:
        if types_of(inputs) is not None:
            raise InputError("A Generator takes no token_type_ids other than 0. Call the model itself for those.")
        return super()._to_ids(inputs, max_length)
