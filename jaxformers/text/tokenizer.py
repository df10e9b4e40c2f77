"""The tokenizer that users hold."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformers.files.errors import InputError, check_choice, check_integer
from jaxformers.files.sources import Source
from jaxformers.files.streams import display_name, open_text
from jaxformers.text import pieces, trimming
from jaxformers.text.offsets import Aligner
from jaxformers.text.pipeline import Pipeline
from jaxformers.text.template import TRUNCATIONS, Template, kept_lengths
from jaxformers.text.words import Word, whole_words


@dataclass(frozen=True)
class Window:
    """One stretch of a long text, ready for a model.

    `offsets` has a `(start, end)` in the windowed text for each id. It is `(0, 0)` for the special
    tokens around it, and for the first text of a pair.
    """

    ids: list[int]
    token_type_ids: list[int]
    offsets: list[tuple[int, int]]


class Cover(NamedTuple):
    """A text's windows, and where its own tokens lie in them."""

    windows: list[Window]
    ranges: list[range]  # Which of the text's tokens each window holds.
    lead: int  # How many ids come before them in each window.
    spans: list[tuple[int, int]]  # Each token's place in the text.


class EncodedRows(NamedTuple):
    ids: list[list[int]]
    types: list[list[int]] | None  # Only for pairs, on a model with segments.
    truncated: int  # How many rows were cut.


@dataclass(frozen=True)
class Conventions:
    """How a model expects its ids to be laid out."""

    single: Template
    pair: Template
    role_ids: dict[str, int]
    special_ids: frozenset[int]
    max_length: int | None
    cuts_left: bool
    has_segments: bool
    trims_offsets: bool


class Tokenizer:
    """Text to ids and back. Get one from `load_tokenizer`. Threads may share it."""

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
        return self._conventions.role_ids.get("bos")

    @property
    def eos_token_id(self) -> int | None:
        return self._conventions.role_ids.get("eos")

    @property
    def mask_token_id(self) -> int | None:
        return self._conventions.role_ids.get("mask")

    @property
    def pad_token_id(self) -> int | None:
        return self._conventions.role_ids.get("pad")

    def encode(self, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text or a pair, however long."""
        texts = [_checked_text(text, "text")] + ([] if pair is None else [_checked_text(pair, "pair")])
        return self._template(pair is not None, add_special_tokens).ids(self._bare_ids(texts))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of one row of ids. Only byte-level BPE gives back the exact input."""
        row = self._checked_ids(ids)
        if skip_special_tokens:
            row = [id for id in row if id not in self._special_ids]
        return self._pipeline.decode(row)

    def tokenize(self, text: str) -> list[str]:
        """The vocabulary's entry for each token of `text`, with no special tokens added."""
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
        """
        return self._cover(text, pair, max_length, stride).windows

    def _cover(self, text: str, pair: str | None, max_length: int, stride: int) -> Cover:
        texts = [_checked_text(text, "text")] + ([] if pair is None else [_checked_text(pair, "pair")])
        template = self._template(pair is not None, True)
        *fixed, ids = self._bare_ids(texts)
        taken = template.special_count + sum(map(len, fixed))
        room = check_integer("max_length", max_length, 1) - taken
        check_integer("stride", stride, 0)
        if room < min(len(ids), stride + 1):
            raise InputError(
                f"max_length={max_length} leaves no room to advance: {taken} tokens are repeated in every "
                f"window, and stride={stride} more overlap. Give a max_length above {taken + stride}, "
                "a smaller stride or a shorter first text."
            )
        spans = self._aligner.spans(texts[-1])
        starts = range(0, len(ids) - stride, room - stride) if len(ids) > room else [0]
        nowhere = [[(0, 0)] * len(row) for row in fixed]
        windows = []
        for start in starts:
            parts = [*fixed, ids[start : start + room]]
            segments = [segment * self._conventions.has_segments for segment in template.segments(parts)]
            offsets = template.spread([*nowhere, spans[start : start + room]], (0, 0))
            windows.append(Window(template.ids(parts), segments, offsets))
        lead = template.spread([*([False] * len(row) for row in fixed), [True]], False).index(True)
        return Cover(windows, [range(start, min(start + room, len(ids))) for start in starts], lead, spans)

    def encode_file(self, path: Source, *, encoding: str | None = None) -> np.ndarray:
        """The int32 ids of a text file, read in pieces, with its line ends kept and no special tokens."""
        return pieces.joined(self._stream_file(path, encoding))

    def trim(self, text: str, max_tokens: int, *, keep: str = "start", boundary: str = "sentence") -> str:
        """The longest start or end of `text` that has at most `max_tokens` tokens, special ones aside.

        It stops at a "sentence", "line" or "word" boundary, and is empty if not even one of those fits.
        """
        _checked_text(text, "text")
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
        columns = [_checked_texts(texts, "texts")] + ([] if pairs is None else [_checked_texts(pairs, "pairs")])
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

    def _checked_ids(self, ids: Any) -> list[int]:
        row = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(row, str | bytes) or not isinstance(row, Iterable):
            raise InputError(f"Expected a list of token ids, not {type(ids).__name__}.")
        row, size = list(row), self.vocab_size
        for id in row:
            if type(id) is not int and (isinstance(id, bool) or not isinstance(id, numbers.Integral)):
                raise InputError(f"Expected one row of whole-number token ids, but it holds {id!r:.40}.")
            if not 0 <= int(id) < size:
                raise InputError(f"Token id {id} is outside this vocabulary, whose ids run from 0 to {size - 1}.")
        return list(map(int, row))

    def _spelling(self, id: int) -> bytes:
        """What a token adds to a running text."""
        return self._pipeline.spelling(int(id))

    def _token_id(self, token: str) -> int | None:
        return self._pipeline.vocab.get(token)

    def _word_ids(self, text: str) -> list[int]:
        """The word of each id in `encode(text, add_special_tokens=False)`."""
        return self._aligner.word_ids(_checked_text(text, "text"))

    def _words(self, text: str, spans: list[tuple[int, int]]) -> list[Word]:
        """The whole words of a text whose tokens lie at `spans`."""
        return whole_words(text, spans, self._word_ids(text), split_further=self._pipeline.kind != "wordpiece")

    def _save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)


def _checked_texts(texts: Any, name: str) -> list[str]:
    if isinstance(texts, str):
        return [_checked_text(texts, name)]
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"{name} should be a string or a list of strings, not {type(texts).__name__}.")
    return [
        text if type(text) is str and text.isascii() else _checked_text(text, f"{name}[{index}]")
        for index, text in enumerate(texts)
    ]


def _checked_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} should be a string, not {type(text).__name__} ({text!r:.40}).")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name} has a lone surrogate, {text[error.start]!a}, at character {error.start}. "
                "Decode its source with the right encoding, or remove that character."
            ) from None
    return text
