"""The tokenizer that users hold."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxformers.errors import InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.text import pieces, trimming
from jaxformers.text.chat import template_variables
from jaxformers.text.checks import checked_ids, checked_pair, checked_text
from jaxformers.text.codec import Codec
from jaxformers.text.messages import Messages
from jaxformers.text.template import TRUNCATIONS
from jaxformers.text.tools import Tool
from jaxformers.text.windows import Window

_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """Text to ids and back. Get one from `load_tokenizer`. Threads may share it.

    >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
    >>> tok.vocab_size, tok.max_length, tok.mask_token_id, tok.eos_token_id
    (30522, 512, 103, None)
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def __repr__(self) -> str:
        return f"<Tokenizer: {self._codec.pipeline.kind}, {self.vocab_size} tokens>"

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return self._codec.pipeline.size

    @property
    def max_length(self) -> int | None:
        """The checkpoint's limit on the tokens in a row, if it states one."""
        return self._codec.conventions.max_length

    @property
    def bos_token_id(self) -> int | None:
        """The id of the token that starts a text, if the checkpoint has one."""
        return self._codec.conventions.role_ids.get("bos")

    @property
    def eos_token_id(self) -> int | None:
        """The id of the token that ends a text, if the checkpoint has one."""
        return self._codec.conventions.role_ids.get("eos")

    @property
    def mask_token_id(self) -> int | None:
        """The id of the token that stands for a hidden one, if the checkpoint has one."""
        return self._codec.conventions.role_ids.get("mask")

    @property
    def pad_token_id(self) -> int | None:
        """The id of the token that fills a short row, if the checkpoint has one."""
        return self._codec.conventions.role_ids.get("pad")

    def encode(self, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text or a pair, however long.

        >>> jf.load_tokenizer("google-bert/bert-base-uncased").encode("Hello world")
        [101, 7592, 2088, 102]
        """
        texts = checked_pair(text, pair)
        return self._codec.template(pair is not None, add_special_tokens).ids(self._codec.bare_ids(texts))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of one row of ids. Only GPT-2's and RoBERTa's kind gives back the exact input.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> tok.decode([101, 7592, 2088, 102], skip_special_tokens=True)
        'hello world'
        """
        row = checked_ids(ids, self.vocab_size)
        if skip_special_tokens:
            row = [id for id in row if id not in self._codec.special_ids]
        text = self._codec.pipeline.decode(row)
        return clean_spaces(text) if self._codec.conventions.cleans_spaces else text

    def tokenize(self, text: str) -> list[str]:
        """The vocabulary's entry for each token of `text`, with no special tokens added.

        >>> jf.load_tokenizer("google-bert/bert-base-uncased").tokenize("Tokenizers")
        ['token', '##izer', '##s']
        """
        return [self._codec.pipeline.tokens[id] for id in self.encode(text, add_special_tokens=False)]

    def __call__(
        self,
        texts: str | Iterable[str],
        pairs: str | Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        truncation: str | bool | None = "auto",
        padding: str = "longest",
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
    ) -> dict[str, np.ndarray]:
        """A model's arguments, as int32 arrays padded to the "longest" row or to "max_length".

        That width is rounded up to `pad_to_multiple_of`. `padding_side` is "left" or "right", and by
        default the checkpoint's, which is the right unless it says otherwise.
        A row past the checkpoint's limit is an error. Give `max_length` to cut rows to that length, or
        `truncation=True` or a strategy to cut them to the limit. With `truncation=None` nothing is
        cut, and only a row that exceeds a `max_length` given here is an error.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> tok(["Hello world", "Hello"])["attention_mask"].tolist()
        [[1, 1, 1, 1], [1, 1, 1, 0]]
        >>> tok("Hello", padding="max_length", max_length=5, padding_side="left")["input_ids"].tolist()
        [[0, 0, 101, 7592, 102]]
        """
        check_choice("padding", padding, ("longest", "max_length"))
        check_choice("padding_side", padding_side, ("right", "left", None))
        multiple = 1 if pad_to_multiple_of is None else check_integer("pad_to_multiple_of", pad_to_multiple_of, 1)
        check_choice("truncation", truncation, ("auto", True, False, *TRUNCATIONS))
        is_limited = bool(truncation)
        if truncation == "auto":
            truncation = max_length is not None
        if not isinstance(truncation, str):
            truncation = "longest_first" if truncation else None
        if max_length is None and (is_limited or padding == "max_length"):
            max_length = self.max_length
        if max_length is None and padding == "max_length":
            raise InputError("padding='max_length' needs a max_length, since this checkpoint states no limit.")
        rows = self._codec.encode_rows(texts, pairs, max_length=max_length, truncation=truncation)
        if max_length is not None and is_limited and max_length % multiple:
            raise InputError(
                f"Rows end at {max_length} tokens, and pad_to_multiple_of={multiple} could pad them past that. "
                f"Give a max_length that is a multiple of {multiple}."
            )
        lengths = np.array([len(row) for row in rows.ids], np.int32)
        width = int(max_length if max_length and padding == "max_length" else lengths.max(initial=0))
        width += -width % multiple
        mask = np.arange(width) < lengths[:, None]
        if padding_side == "left" or (padding_side is None and self._codec.conventions.pads_left):
            mask = mask[:, ::-1]

        def padded(values: list[list[int]] | None, fill: int) -> np.ndarray:
            array = np.full(mask.shape, fill, np.int32)
            if values is not None:
                array[mask] = np.fromiter(itertools.chain.from_iterable(values), np.int32)
            return array

        batch = {
            "input_ids": padded(rows.ids, self.pad_token_id or 0),
            "attention_mask": mask.astype(np.int32),
        }
        if self._codec.conventions.has_segments:
            batch["token_type_ids"] = padded(rows.types, 0)
        return batch

    def apply_chat_template(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Tool] | None = None,
        **variables: Any,
    ) -> str:
        """A conversation as the model's text, which ends where the assistant's reply begins unless told otherwise.

        With `continue_final_message`, it ends inside the last message instead. The text has its special tokens
        already, so encode it with `add_special_tokens=False`. Encoded as it is returned, a control token that a
        message spells out stays text.

        `tools` are functions or their JSON schemas. `variables`, such as `enable_thinking`, go to the template.

        >>> tok = jf.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tok.apply_chat_template([{"role": "user", "content": "Hi"}]).splitlines()[-2:]
        ['Hi<|im_end|>', '<|im_start|>assistant']
        """
        check_choice("add_generation_prompt", add_generation_prompt, (True, False))
        check_choice("continue_final_message", continue_final_message, (True, False))
        given = template_variables(tools, variables) if tools is not None or variables else None
        return self._codec.chats.encode(messages, add_generation_prompt, continue_final_message, given).text

    def windows(self, text: str, pair: str | None = None, *, max_length: int, stride: int = 0) -> list[Window]:
        """Cover the last text with rows of at most `max_length` ids that overlap by `stride` tokens.

        The first text of a pair is repeated whole in every window.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> [tok.decode(window.ids) for window in tok.windows("a b c", max_length=4, stride=1)]
        ['[CLS] a b [SEP]', '[CLS] b c [SEP]']
        """
        return self._codec.cover(text, pair, max_length, stride).windows

    def encode_file(self, path: Source, *, encoding: str | None = None) -> np.ndarray:
        """The int32 ids of a text file, read in pieces, with its line ends kept and no special tokens.

        >>> from pathlib import Path
        >>> _ = Path("hello.txt").write_text("Hello world")
        >>> jf.load_tokenizer("google-bert/bert-base-uncased").encode_file("hello.txt").tolist()
        [7592, 2088]
        """
        return pieces.joined(self._codec.stream_file(path, encoding))

    def trim(self, text: str, max_tokens: int, *, keep: str = "start", boundary: str = "sentence") -> str:
        """The longest start or end of `text` that has at most `max_tokens` tokens, special ones aside.

        It stops at a "sentence", "line" or "word" boundary, and is empty if not even one of those fits.

        >>> jf.load_tokenizer("google-bert/bert-base-uncased").trim("It rained. We stayed in.", 5)
        'It rained.'
        """
        checked_text(text, "text")
        check_integer("max_tokens", max_tokens, 0)
        check_choice("keep", keep, ("start", "end"))
        check_choice("boundary", boundary, trimming.BOUNDARIES)
        return trimming.trim(text, lambda part: len(self._codec.bare_ids([part])[0]) <= max_tokens, keep, boundary)


def clean_spaces(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def codec_of(tokenizer: Tokenizer) -> Codec:
    return tokenizer._codec


def with_languages(tokenizer: Tokenizer, source: str | None, target: str | None) -> Tokenizer:
    """None leaves one as it is."""
    codec = codec_of(tokenizer)
    if codec.languages is None:
        raise InputError("src_lang and tgt_lang are for NLLB and M2M-100. This tokenizer has no tokens for languages.")
    return Tokenizer(codec.in_languages(codec.languages.chosen(source, target)))
