"""Text to ids and back, in the forms that the rest of the package needs. Users see it through `Tokenizer`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import CheckpointError, InputError, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.records.streams import display_name, open_text
from jaxformers.text import pieces
from jaxformers.text.chat import ChatTemplate, Messages
from jaxformers.text.checks import checked_pair, checked_text, checked_texts
from jaxformers.text.offsets import Aligner
from jaxformers.text.pipeline import Pipeline
from jaxformers.text.template import TRUNCATIONS, Conventions, Template, kept_lengths
from jaxformers.text.windows import Cover, cover
from jaxformers.text.words import Word, whole_words


class EncodedRows(NamedTuple):
    ids: list[list[int]]
    types: list[list[int]] | None  # Only for pairs, on a model with segments.
    truncated: int  # How many rows were cut.


class EncodedReplies(NamedTuple):
    ids: list[int]
    is_reply: np.ndarray  # For each id, whether the assistant wrote it.


class Codec:
    def __init__(
        self,
        pipeline: Pipeline,
        conventions: Conventions,
        chat: ChatTemplate,
        files: dict[str, bytes],
        targets: Pipeline | None = None,
    ) -> None:
        """`targets` is for a tokenizer that splits the texts of its target language in another way."""
        self.for_targets = self if targets is None else Codec(targets, conventions, chat, files)
        self.chat = chat
        self.pipeline = pipeline
        self.conventions = conventions
        self._files = files
        self._cutter = pieces.Cutter(pipeline)
        self.aligner = Aligner(pipeline, conventions.trims_offsets)
        self.special_ids = conventions.special_ids
        self.spaces_after_words = pipeline.kind == "ctrl"

    def encode_rows(
        self,
        texts: str | Iterable[str],
        pairs: str | Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        truncation: str | None = "longest_first",
        add_special_tokens: bool = True,
    ) -> EncodedRows:
        """Ragged rows. Here `max_length=None` means no limit."""
        check_choice("truncation", truncation, TRUNCATIONS)
        columns = [checked_texts(texts, "texts")] + ([] if pairs is None else [checked_texts(pairs, "pairs")])
        if len(columns[0]) != len(columns[-1]):
            raise InputError(
                f"There are {len(columns[0])} texts but {len(columns[1])} pairs. Give one pair for each text."
            )
        template = self.template(pairs is not None, add_special_tokens)
        rows: list[Any] = list(zip(*map(self.bare_ids, columns), strict=True))
        truncated = 0
        if max_length is not None:
            special = template.special_count
            room = check_integer("max_length", max_length, max(special, 1)) - special
            for index, row in enumerate(rows):
                if (length := sum(map(len, row))) > room:
                    try:
                        rows[index] = self._truncate(row, room, truncation)
                    except InputError as error:
                        raise InputError(
                            f"Row {index} has {length + special} tokens, over max_length={max_length}, and {error}"
                        ) from None
                    truncated += 1
        typed = pairs is not None and self.conventions.has_segments
        types = [template.segments(row) for row in rows] if typed else None
        return EncodedRows([template.ids(row) for row in rows], types, truncated)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool) -> list[int]:
        return self._chat_ids([self.chat.render(messages, add_generation_prompt)])[0]

    def encode_replies(self, messages: Messages) -> Iterator[EncodedReplies]:
        """A conversation as rows to train on. A token that lies across the edge of a reply belongs to it."""
        added = tuple(token["content"] for token in self.pipeline.added.values())
        for text, spans in self.chat.replies(messages, added):
            ids, *beginnings = self._chat_ids([text, *(text[:edge] for span in spans for edge in span)])
            is_reply = np.zeros(len(ids), bool)
            for before, through in zip(beginnings[::2], beginnings[1::2], strict=True):
                stop = min(_common_length(through, ids) + 1, len(through))
                is_reply[_common_length(before, ids) : stop] = True
            yield EncodedReplies(ids, is_reply)

    def _chat_ids(self, texts: list[str]) -> list[list[int]]:
        """A template writes its own start token, so none is added."""
        if self.chat.sanitizes:
            raise CheckpointError(
                "tokenizer_config.json sets sanitize_control_tokens, which is not supported. "
                "Remove that key to let a special token in a message count as that token."
            )
        return self.bare_ids([checked_text(text, "The conversation") for text in texts])

    def _truncate(self, row: tuple[list[int], ...], room: int, truncation: str | None) -> list[list[int]]:
        kept = kept_lengths(list(map(len, row)), room, truncation, favour_first=self.pipeline.kind == "ctrl")
        left = self.conventions.cuts_left
        return [ids[len(ids) - count :] if left else ids[:count] for ids, count in zip(row, kept, strict=True)]

    def template(self, paired: bool, add_special_tokens: bool) -> Template:
        template = self.conventions.pair if paired else self.conventions.single
        return template if add_special_tokens else template.bare()

    def bare_ids(self, texts: list[str]) -> list[list[int]]:
        longest = 4 * pieces.PIECE_CHARACTERS
        short = iter(self.pipeline.lists([text for text in texts if len(text) <= longest]))
        return [next(short) if len(text) <= longest else self._cutter.encode(text).tolist() for text in texts]

    def bare_arrays(self, texts: list[str]) -> list[np.ndarray]:
        longest = 4 * pieces.PIECE_CHARACTERS
        short = iter(self.pipeline.arrays([text for text in texts if len(text) <= longest]))
        return [next(short) if len(text) <= longest else self._cutter.encode(text) for text in texts]

    def stream_file(self, path: Source, encoding: str | None = None) -> Iterator[np.ndarray]:
        with open_text(path, encoding) as stream:
            blocks = iter(lambda: stream.read(pieces.BLOCK_CHARACTERS), "")
            yield from self._cutter.stream(blocks, display_name(path))

    def spelling(self, id: int) -> bytes:
        """What a token adds to a running text."""
        return self.pipeline.spelling(int(id))

    def token_id(self, token: str) -> int | None:
        return self.pipeline.vocab.get(token)

    def word_ids(self, text: str) -> list[int]:
        """The word of each id in `encode(text, add_special_tokens=False)`."""
        return self.aligner.word_ids(checked_text(text, "text"))

    def words(self, text: str, spans: list[tuple[int, int]]) -> list[Word]:
        """The whole words of a text whose tokens lie at `spans`."""
        return whole_words(text, spans, self.word_ids(text), split_further=self.pipeline.kind != "wordpiece")

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def cover(self, text: str, pair: str | None, max_length: int, stride: int) -> Cover:
        texts = checked_pair(text, pair)
        template, spans = self.template(pair is not None, True), self.aligner.spans(texts[-1])
        return cover(template, self.bare_ids(texts), spans, max_length, stride, self.conventions.has_segments)


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
