"""From messages to ids. Only the template writes control tokens, and a message's words stay text."""

import collections
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import CheckpointError, InputError
from jaxformers.text.chat import ChatTemplate, Replies
from jaxformers.text.checks import checked_text
from jaxformers.text.control_tokens import ControlTokens, Disguise
from jaxformers.text.messages import Messages, checked_messages
from jaxformers.text.pipeline import Pipeline


class EncodedChat(NamedTuple):
    text: str
    ids: list[int]


class EncodedReplies(NamedTuple):
    ids: list[int]
    is_reply: np.ndarray  # For each id, whether the assistant wrote it.


class ChatEncoder:
    def __init__(
        self,
        template: ChatTemplate,
        pipeline: Pipeline,
        unknown_id: int | None,
        bare_ids: Callable[[list[str]], list[list[int]]],
    ) -> None:
        """A template writes its own start token, so `bare_ids` adds none."""
        self.template, self._pipeline, self._unknown_id, self._bare_ids = template, pipeline, unknown_id, bare_ids

    def encode(
        self, messages: Messages, add_generation_prompt: bool, continues: bool, variables: Mapping[str, Any] | None
    ) -> EncodedChat:
        """With `variables`, even empty ones, tools and their calls must all be written."""

        def write(template: ChatTemplate, messages: Messages) -> list[Replies]:
            if continues:
                return [Replies(template.split_at_final_message(messages)[0], [])]
            return [Replies(template.render(messages, add_generation_prompt), [])]

        template = self.template.given(variables or {})
        messages = template.with_parts_joined(checked_messages(messages))
        if continues and messages[-1].get("tool_calls"):
            raise InputError("The last message has tool_calls after its text, so it cannot be continued.")
        if variables is not None:
            template.refuse_to_drop_tools(messages)
        (written,), disguise = self._guarded(write, template, messages)
        return self._encode(written.text, disguise)

    def encode_replies(self, messages: Messages, *, trusted: bool = False) -> Iterator[EncodedReplies]:
        """A conversation as rows to train on. A token that lies across the edge of a reply belongs to it.

        In `trusted` messages, a control token that is spelt out counts as that token.
        """
        added = tuple(token["content"] for token in self._pipeline.added.values())
        write, template = functools.partial(ChatTemplate.replies, end_tokens=added), self.template
        messages = template.with_parts_joined(checked_messages(messages))
        rows, disguise = (write(template, messages), None) if trusted else self._guarded(write, template, messages)
        for text, spans in rows:
            ids = self._encode(text, disguise).ids
            is_reply = np.zeros(len(ids), bool)
            for span in spans:
                before, through = (self._encode(text[:edge], disguise).ids for edge in span)
                stop = min(common_length(through, ids) + 1, len(through))
                is_reply[common_length(before, ids) : stop] = True
            yield EncodedReplies(ids, is_reply)

    @functools.cached_property
    def end_of_reply(self) -> int | None:
        """The control token that the template closes the assistant's message with, if any."""
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            _, closing = self.template.split_at_final_message(exchange)
        except (InputError, CheckpointError):  # Whoever sends messages is told what is wrong with the template.
            return None
        token = self._controls.first_in(closing.lstrip())
        return None if token is None else self._pipeline.vocab[token]

    @functools.cached_property
    def control_ids(self) -> dict[str, int]:
        return {token: self._pipeline.vocab[token] for token in self._controls.tokens}

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        """The special tokens, and the added ones that the checkpoint lists or that its template holds."""
        source, tokens = self.template.sources(), []
        for token in self._pipeline.added.values():
            text = token["content"]
            is_markup = text in source and not "".join(text.split()).isalnum()
            is_ordinary = text.isspace() or (len(text) == 1 and text.isascii())  # Some pad with "!".
            if (token["special"] or is_markup or text in self.template.control_tokens) and not is_ordinary:
                tokens.append(text)
        return ControlTokens(tokens)

    def _guarded(
        self, write: Callable[[ChatTemplate, Messages], list[Replies]], template: ChatTemplate, messages: Messages
    ) -> tuple[list[Replies], Disguise | None]:
        """What `write` gives, in a disguise if the messages, tools or variables add a control token to it."""
        plain = write(template, messages)
        taken = {*json.dumps([messages, template.variables], ensure_ascii=False), *template.source()}
        disguise = Disguise(self._controls, taken)
        hidden, variables = disguise.hide(messages), disguise.hidden(template.variables)
        if hidden == messages and variables == template.variables:
            return plain, disguise
        guarded = [_unescaped(row, disguise) for row in write(template.given(variables), hidden)]
        plain_tokens, own_tokens = ([self._controls.found_in(row.text) for row in rows] for rows in (plain, guarded))
        return plain if plain_tokens == own_tokens else guarded, disguise

    def _encode(self, written: str, disguise: Disguise | None) -> EncodedChat:
        text = checked_text(written if disguise is None else disguise.reveal(written), "The conversation")
        (ids,) = self._bare_ids([text])
        if disguise is not None:
            self._check_control_ids(ids, written)
        return EncodedChat(text, ids)

    def _check_control_ids(self, ids: list[int], written: str) -> None:
        """A normalizer can make a control token out of other characters, such as full-width ones."""
        own, counts = collections.Counter(self._controls.found_in(written)), collections.Counter(ids)
        for token in self._controls.tokens:
            id = self._pipeline.vocab[token]
            if counts[id] > own[token] and id != self._unknown_id:
                raise InputError(f"A message holds text that this tokenizer can only read as {token!r}. Remove it.")


def _unescaped(row: Replies, disguise: Disguise) -> Replies:
    spans = [tuple(len(disguise.unescaped(row.text[:edge])) for edge in span) for span in row.spans]
    return Replies(disguise.unescaped(row.text), [(start, end) for start, end in spans])


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that they share."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
