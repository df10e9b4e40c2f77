"""Text to ids and back, in the forms that the rest of the package needs. Users see it through `Tokenizer`."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformers.errors import InputError, TextTooLong, check_choice, check_integer
from jaxformers.hub.sources import Source
from jaxformers.records.streams import display_name, open_text
from jaxformers.text import pieces
from jaxformers.text.chat import ChatTemplate
from jaxformers.text.chat_ids import ChatEncoder
from jaxformers.text.checks import checked_pair, checked_text, checked_texts
from jaxformers.text.control_tokens import ChatText
from jaxformers.text.languages import Languages
from jaxformers.text.offsets import Aligner
from jaxformers.text.pipeline import Pipeline
from jaxformers.text.template import TRUNCATIONS, Conventions, Template, kept_lengths
from jaxformers.text.windows import Cover, cover
from jaxformers.text.words import Word, whole_words


class EncodedRows(NamedTuple):
    ids: list[list[int]]
    types: list[list[int]] | None  # Only for pairs, on a model with segments.
    truncated: int  # How many rows were cut.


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
        self.languages: Languages | None = None
        self.chats = ChatEncoder(chat, pipeline, conventions.role_ids.get("unk"), self.bare_ids)
        self.pipeline = pipeline
        self.conventions = conventions
        self._files = files
        self._cutter = pieces.Cutter(pipeline)
        self.aligner = Aligner(pipeline, conventions.trims_offsets)
        self.special_ids = conventions.special_ids
        self.spaces_after_words = pipeline.kind == "ctrl"

    def in_languages(self, languages: Languages) -> "Codec":
        source, target = copy.copy(self), copy.copy(self)
        for codec, code in ((source, languages.source), (target, languages.target or languages.source)):
            templates: dict[str, Any] = languages.templates(code)
            codec.conventions = dataclasses.replace(self.conventions, **templates)
            codec.languages, codec.for_targets = languages, target
        return source

    def encode_rows(
        self,
        texts: str | Iterable[str],
        pairs: str | Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        truncation: str | None = "longest_first",
    ) -> EncodedRows:
        """Ragged rows. Here `max_length=None` means no limit."""
        check_choice("truncation", truncation, TRUNCATIONS)
        columns = [checked_texts(texts, "texts")] + ([] if pairs is None else [checked_texts(pairs, "pairs")])
        if len(columns[0]) != len(columns[-1]):
            raise InputError(
                f"There are {len(columns[0])} texts but {len(columns[1])} pairs. Give one pair for each text."
            )
        template = self.template(pairs is not None)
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
                        raise TextTooLong(
                            f"Row {index} has {length + special} tokens, over the limit of {max_length}, and {error}"
                        ) from None
                    truncated += 1
        typed = pairs is not None and self.conventions.has_segments
        types = [template.segments(row) for row in rows] if typed else None
        return EncodedRows([template.ids(row) for row in rows], types, truncated)

    def _truncate(self, row: tuple[list[int], ...], room: int, truncation: str | None) -> list[list[int]]:
        kept = kept_lengths(list(map(len, row)), room, truncation, favour_first=self.pipeline.kind == "ctrl")
        left = self.conventions.cuts_left
        return [ids[len(ids) - count :] if left else ids[:count] for ids, count in zip(row, kept, strict=True)]

    def template(self, paired: bool, add_special_tokens: bool = True) -> Template:
        template = self.conventions.pair if paired else self.conventions.single
        return template if add_special_tokens else template.bare()

    def bare_ids(self, texts: list[str]) -> list[list[int]]:
        longest = 4 * pieces.PIECE_CHARACTERS
        is_usual = [len(text) <= longest and not isinstance(text, ChatText) for text in texts]
        usual = iter(self.pipeline.lists(list(itertools.compress(texts, is_usual))))
        return [next(usual) if fits else self._in_parts(text) for text, fits in zip(texts, is_usual, strict=True)]

    def _in_parts(self, text: str) -> list[int]:
        if not isinstance(text, ChatText):
            return self._cutter.encode(text).tolist()
        first, *rest = (text[start:end] for start, end in itertools.pairwise([0, *text.cuts, len(text)]))
        # Behind a line end, a part does not gain the space that some tokenizers put before a text.
        ids, line_end, *others = self.bare_ids([first, "\n", *("\n" + part for part in rest)])
        for part, behind in zip(rest, others, strict=True):
            is_apart = behind[: len(line_end)] == line_end
            ids += behind[len(line_end) :] if is_apart else self.bare_ids([part])[0]
        return ids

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
        files = dict(self._files)
        if self.languages is not None:
            chosen = {"src_lang": self.languages.source, "tgt_lang": self.languages.target}
            config = json.loads(files.get("tokenizer_config.json", b"{}")) | chosen
            files["tokenizer_config.json"] = (json.dumps(config, indent=2) + "\n").encode()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def cover(self, text: str, pair: str | None, max_length: int, stride: int) -> Cover:
        texts = checked_pair(text, pair)
        template, spans = self.template(pair is not None), self.aligner.spans(texts[-1])
        return cover(template, self.bare_ids(texts), spans, max_length, stride, self.conventions.has_segments)
