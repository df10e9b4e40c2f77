"""The tokenizer that users hold."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformers.files.errors import InputError, check_choice, check_integer
from jaxformers.files.sources import Source
from jaxformers.files.streams import display_name, open_text
from jaxformers.text import pieces, trimming
from jaxformers.text.checks import checked_ids, checked_pair, checked_text, checked_texts
from jaxformers.text.offsets import Aligner
from jaxformers.text.pipeline import Pipeline
from jaxformers.text.template import TRUNCATIONS, Conventions, Template, kept_lengths
from jaxformers.text.windows import Cover, Window, cover
from jaxformers.text.words import Word, whole_words


class EncodedRows(NamedTuple):
    ids: list[list[int]]
    types: list[list[int]] | None  # Only for pairs, on a model with segments.
    truncated: int  # How many rows were cut.


class Tokenizer:
    """Text to ids and back. Get one from `load_tokenizer`. Threads may share it.

    >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
    >>> tok.vocab_size, tok.max_length, tok.mask_token_id, tok.eos_token_id
    (30522, 512, 103, None)
    """

    def __init__(self, pipeline: Pipeline, conventions: Conventions, files: dict[str, bytes]) -> None:
        self._pipeline = pipeline
        self._conventions = conventions
        self._files = files
        self._cutter = pieces.Cutter(pipeline)
        self._aligner = Aligner(pipeline, conventions.trims_offsets)
        self._special_ids = conventions.special_ids
        self._spaces_after_words = pipeline.kind == "ctrl"

    def __repr__(self) -> str:
        return f"<Tokenizer: {self._pipeline.kind}, {self.vocab_size} tokens>"

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return self._pipeline.size

    @property
    def max_length(self) -> int | None:
        """The checkpoint's limit on the tokens in a row, if it states one."""
        return self._conventions.max_length

    @property
    def bos_token_id(self) -> int | None:
        """The id of the token that starts a text, if the checkpoint has one."""
        return self._conventions.role_ids.get("bos")

    @property
    def eos_token_id(self) -> int | None:
        """The id of the token that ends a text, if the checkpoint has one."""
        return self._conventions.role_ids.get("eos")

    @property
    def mask_token_id(self) -> int | None:
        """The id of the token that stands for a hidden one, if the checkpoint has one."""
        return self._conventions.role_ids.get("mask")

    @property
    def pad_token_id(self) -> int | None:
        """The id of the token that fills a short row, if the checkpoint has one."""
        return self._conventions.role_ids.get("pad")

    def encode(self, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text or a pair, however long.

        >>> jf.load_tokenizer("google-bert/bert-base-uncased").encode("Hello world")
        [101, 7592, 2088, 102]
        """
        texts = checked_pair(text, pair)
        return self._template(pair is not None, add_special_tokens).ids(self._bare_ids(texts))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of one row of ids. Only byte-level BPE gives back the exact input.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> tok.decode([101, 7592, 2088, 102], skip_special_tokens=True)
        'hello world'
        """
        row = checked_ids(ids, self.vocab_size)
        if skip_special_tokens:
            row = [id for id in row if id not in self._special_ids]
        return self._pipeline.decode(row)

    def tokenize(self, text: str) -> list[str]:
        """The vocabulary's entry for each token of `text`, with no special tokens added.

        >>> jf.load_tokenizer("google-bert/bert-base-uncased").tokenize("Tokenizers")
        ['token', '##izer', '##s']
        """
        return [self._pipeline.tokens[id] for id in self.encode(text, add_special_tokens=False)]

    def __call__(
        self,
        texts: str | Iterable[str],
        pairs: str | Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        truncation: str | None = "longest_first",
    ) -> dict[str, np.ndarray]:
        """A model's arguments, as int32 arrays padded on the right to the longest row.

        Rows are cut to `max_length`, by default the checkpoint's. With `truncation=None` nothing is
        cut, and a row that exceeds a `max_length` given here is an error.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> tok(["Hello world", "Hello"])["attention_mask"].tolist()
        [[1, 1, 1, 1], [1, 1, 1, 0]]
        """
        if max_length is None and truncation is not None:
            max_length = self.max_length
        rows = self._encode_rows(texts, pairs, max_length=max_length, truncation=truncation)
        lengths = np.array([len(row) for row in rows.ids], np.int32)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]

        def padded(values: list[list[int]] | None, fill: int) -> np.ndarray:
            array = np.full(mask.shape, fill, np.int32)
            if values is not None:
                array[mask] = np.fromiter(itertools.chain.from_iterable(values), np.int32)
            return array

        batch = {
            "input_ids": padded(rows.ids, self.pad_token_id or 0),
            "attention_mask": mask.astype(np.int32),
        }
        if self._conventions.has_segments:
            batch["token_type_ids"] = padded(rows.types, 0)
        return batch

    def windows(self, text: str, pair: str | None = None, *, max_length: int, stride: int = 0) -> list[Window]:
        """Cover the last text with rows of at most `max_length` ids that overlap by `stride` tokens.

        The first text of a pair is repeated whole in every window.

        >>> tok = jf.load_tokenizer("google-bert/bert-base-uncased")
        >>> [tok.decode(window.ids) for window in tok.windows("a b c", max_length=4, stride=1)]
        ['[CLS] a b [SEP]', '[CLS] b c [SEP]']
        """
        return self._cover(text, pair, max_length, stride).windows

    def _cover(self, text: str, pair: str | None, max_length: int, stride: int) -> Cover:
        texts = checked_pair(text, pair)
        template, spans = self._template(pair is not None, True), self._aligner.spans(texts[-1])
        return cover(template, self._bare_ids(texts), spans, max_length, stride, self._conventions.has_segments)

    def encode_file(self, path: Source, *, encoding: str | None = None) -> np.ndarray:
        """The int32 ids of a text file, read in pieces, with its line ends kept and no special tokens.

        >>> from pathlib import Path
        >>> _ = Path("hello.txt").write_text("Hello world")
        >>> jf.load_tokenizer("google-bert/bert-base-uncased").encode_file("hello.txt").tolist()
        [7592, 2088]
        """
        return pieces.joined(self._stream_file(path, encoding))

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
        return trimming.trim(text, lambda part: len(self._bare_ids([part])[0]) <= max_tokens, keep, boundary)

    def _encode_rows(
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
        template = self._template(pairs is not None, add_special_tokens)
        rows: list[Any] = list(zip(*map(self._bare_ids, columns), strict=True))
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
        typed = pairs is not None and self._conventions.has_segments
        types = [template.segments(row) for row in rows] if typed else None
        return EncodedRows([template.ids(row) for row in rows], types, truncated)

    def _truncate(self, row: tuple[list[int], ...], room: int, truncation: str | None) -> list[list[int]]:
        kept = kept_lengths(list(map(len, row)), room, truncation, favour_first=self._pipeline.kind == "ctrl")
        left = self._conventions.cuts_left
        return [ids[len(ids) - count :] if left else ids[:count] for ids, count in zip(row, kept, strict=True)]

    def _template(self, paired: bool, add_special_tokens: bool) -> Template:
        template = self._conventions.pair if paired else self._conventions.single
        return template if add_special_tokens else template.bare()

    def _bare_ids(self, texts: list[str]) -> list[list[int]]:
        longest = 4 * pieces.PIECE_CHARACTERS
        short = iter(self._pipeline.lists([text for text in texts if len(text) <= longest]))
        return [next(short) if len(text) <= longest else self._cutter.encode(text).tolist() for text in texts]

    def _bare_arrays(self, texts: list[str]) -> list[np.ndarray]:
        longest = 4 * pieces.PIECE_CHARACTERS
        short = iter(self._pipeline.arrays([text for text in texts if len(text) <= longest]))
        return [next(short) if len(text) <= longest else self._cutter.encode(text) for text in texts]

    def _stream_file(self, path: Source, encoding: str | None = None) -> Iterator[np.ndarray]:
        with open_text(path, encoding) as stream:
            blocks = iter(lambda: stream.read(pieces.BLOCK_CHARACTERS), "")
            yield from self._cutter.stream(blocks, display_name(path))

    def _spelling(self, id: int) -> bytes:
        """What a token adds to a running text."""
        return self._pipeline.spelling(int(id))

    def _token_id(self, token: str) -> int | None:
        return self._pipeline.vocab.get(token)

    def _word_ids(self, text: str) -> list[int]:
        """The word of each id in `encode(text, add_special_tokens=False)`."""
        return self._aligner.word_ids(checked_text(text, "text"))

    def _words(self, text: str, spans: list[tuple[int, int]]) -> list[Word]:
        """The whole words of a text whose tokens lie at `spans`."""
        return whole_words(text, spans, self._word_ids(text), split_further=self._pipeline.kind != "wordpiece")

    def _save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
