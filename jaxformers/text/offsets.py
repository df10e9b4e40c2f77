"""Where each token lies in its text, and which word it belongs to.

tokenizers 1.x reports neither, so both are rebuilt here, for every version alike: normalize the text
while remembering where each character came from, then walk the tokens along it.
"""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterator

from jaxformers.text.backend import BYTE_ALPHABET, Backend, byte_level_spec, components
from jaxformers.text.ctrl import WORD_END
from jaxformers.text.pipeline import Pipeline

Span = tuple[int, int]

_METASPACE = "\u2581"
_NOT_SPACES = "\x1c\x1d\x1e\x1f"  # Spaces to Python, but not to Unicode.
# GPT-2's words, on text whose other characters have been replaced by ASCII ones of the same class.
_BYTE_LEVEL_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?(?:[A-Za-z]+|\d+|[^\sA-Za-z\d]+)|\s+(?!\S)|\s+", re.ASCII)


class Aligner:
    def __init__(self, pipeline: Pipeline, trims_spaces: bool) -> None:
        self._pipeline = pipeline
        self._trims_spaces = trims_spaces

    def spans(self, text: str) -> list[Span]:
        """For each token, the slice of `text` that it stands for."""
        return self._spans(text, self._pipeline.backend.lists([text])[0])

    def word_ids(self, text: str) -> list[int]:
        """For each token, the number of the pre-tokenizer's word that it is part of."""
        ids = self._pipeline.backend.lists([text])[0]
        return [count - 1 for count in itertools.accumulate(map(int, self._word_starts(text, ids)))]

    def _spans(self, text: str, ids: list[int]) -> list[Span]:
        normal, origins = self._normalize_with_origins(text)
        walks = {"byte-level": self._walk_bytes, "byte-fallback": self._walk_fallback, "clip": self._walk_clip}
        if walk := walks.get(self._pipeline.kind):
            origins = [origin for char, origin in zip(normal, origins, strict=True) for _ in char.encode()]
            found = walk(normal.encode(), ids)
        else:
            found = self._walk_characters(text, normal, origins, ids)
        origins.append((len(text), len(text)))
        last = len(origins) - 1
        spans: list[Span] = []
        for id, (first, stop) in zip(ids, found, strict=True):
            # A token that is only an inserted space takes the character that it was put before.
            start, end = origins[min(first, last)][0], origins[min(max(stop - 1, first), last)][1]
            if token := self._pipeline.added.get(id):
                floor = spans[-1][1] if spans else 0
                while token["lstrip"] and start > floor and _is_space(text[start - 1]):
                    start -= 1
                while token["rstrip"] and end < len(text) and _is_space(text[end]):
                    end += 1
            if self._trims_spaces:
                start, end = _trimmed(text, start, end if stop > first else start, None if token else " ")
            spans.append((start, end))
        return spans

    def _walk_bytes(self, normal: bytes, ids: list[int]) -> Iterator[Span]:
        at, fresh = 0, True
        for id in ids:
            if token := self._pipeline.added.get(id):
                piece = self._normalize([token["content"]])[0].encode()
                start = max(normal.find(piece, at), at)
                at, fresh = start + len(piece), True
                if token["rstrip"]:
                    after = normal[at:].decode()
                    at += len("".join(itertools.takewhile(_is_space, after)).encode())
                yield start, start + len(piece)
                continue
            inserted = fresh and self._pipeline.adds_prefix_space and not normal.startswith(b" ", at)
            start, at, fresh = at, at + len(self._pipeline.spelling(id)) - inserted, False
            yield start, at

    def _walk_fallback(self, normal: bytes, ids: list[int]) -> Iterator[Span]:
        """Each run of ordinary tokens may begin with a space that encoding inserted."""
        at = 0
        for is_added, run in itertools.groupby(ids, self._pipeline.added.__contains__):
            pieces = list(map(self._pipeline.spelling, run))
            if not is_added and not normal.startswith(b"".join(pieces), at):
                pieces[0] = pieces[0].removeprefix(b" ")
            for piece in pieces:
                start = max(normal.find(piece, at), at) if is_added else at
                at = start + len(piece)
                yield start, at

    def _walk_clip(self, normal: bytes, ids: list[int]) -> Iterator[Span]:
        """No token holds the spaces between words. The unknown token stands for one byte, or for itself."""
        at = 0
        for id in ids:
            while normal.startswith(b" ", at):
                at += 1
            piece = self._piece(id).encode() if id in self._pipeline.added else self._pipeline.spelling(id).strip(b" ")
            start, at = at, at + (len(piece) if normal.startswith(piece, at) else 1)
            yield start, at

    def _walk_characters(self, text: str, normal: str, origins: list[Span], ids: list[int]) -> Iterator[Span]:
        pipeline = self._pipeline
        pieces = {id: self._piece(id) for id in set(ids)}
        at = 0
        for index, id in enumerate(ids):
            piece = pieces[id]
            while at < len(normal) and self._is_gap(normal[at]) and not (piece and normal.startswith(piece, at)):
                at += 1
            start = at
            if at == len(normal):
                pass
            elif id == pipeline.backend_unknown and not text.startswith(pipeline.backend_tokens[id], origins[at][0]):
                following = ids[index + 1] if index + 1 < len(ids) else None
                at = self._end_of_unknown(normal, at, following, pieces)
            elif normal.startswith(piece, at):
                at += len(piece)
            else:  # A normalizer that looks at its neighbours: find the footing again nearby.
                start = max(normal.find(piece, at, at + len(piece) + 16), at)
                at = min(start + len(piece), len(normal))
            yield start, at

    def _piece(self, id: int) -> str:
        """A token as it appears in the normalized text."""
        token = self._pipeline.backend_tokens[id]
        if id in self._pipeline.added:
            return self._normalize([token])[0].strip() or token
        if self._pipeline.kind == "sentencepiece":
            return token.removeprefix(_METASPACE)
        return token.removeprefix(self._pipeline.continuation).removesuffix(WORD_END)

    def _is_gap(self, char: str) -> bool:
        return _is_space(char) or (char == _METASPACE and self._pipeline.kind == "sentencepiece")

    def _end_of_unknown(self, normal: str, start: int, following: int | None, pieces: dict[int, str]) -> int:
        """CTRL's unknown token is one character, WordPiece's a word, and SentencePiece's a run."""
        kind = self._pipeline.kind
        if kind == "ctrl" or (kind == "wordpiece" and _is_punctuation(normal[start])):
            return start + 1
        may_adjoin = kind != "wordpiece" or following in self._pipeline.added
        stopper = pieces[following] if following is not None and may_adjoin else ""
        if stopper and kind == "sentencepiece" and self._pipeline.backend_tokens[following or 0][0] == _METASPACE:
            stopper = ""
        for at in range(start + 1, len(normal)):
            ends_word = self._is_gap(normal[at]) or (kind == "wordpiece" and _is_punctuation(normal[at]))
            if ends_word or (stopper and normal.startswith(stopper, at)):
                return at
        return len(normal)

    def _normalize_with_origins(self, text: str) -> tuple[str, list[Span]]:
        if self._pipeline.kind == "byte-fallback":  # Its normalizer, if any, only marks the spaces.
            return text.replace(_METASPACE, " "), [(at, at + 1) for at in range(len(text))]
        if self._pipeline.normalizer is None:
            return text, [(at, at + 1) for at in range(len(text))]
        # A letter and its marks may be normalized as one. So may a run that is replaced, such as ALBERT's ``.
        runs = self._replaced_runs(text)
        inside = {at for start, end in runs.items() for at in range(start + 1, end)}
        starts = [at for at, char in enumerate(text) if at == 0 or not (_is_mark(char) or at in inside)]
        clusters = [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]
        units = list({*text, *clusters})
        normal_of = dict(zip(units, self._normalize(units), strict=True))
        origins: list[Span] = []
        for start, cluster in zip(starts, clusters, strict=True):
            if normal_of[cluster] == "".join(normal_of[char] for char in cluster):
                origins += [(at, at + 1) for at, char in enumerate(cluster, start) for _ in normal_of[char]]
            else:
                first = runs[start] - 1 if start in runs else start  # transformers points at a run's last character.
                origins += [(first, start + len(cluster))] * len(normal_of[cluster])
        return "".join(normal_of[cluster] for cluster in clusters), origins

    def _replaced_runs(self, text: str) -> dict[int, int]:
        """The start and end of each fixed string that the normalizer replaces."""
        patterns = [step["pattern"] for step in components(self._pipeline.normalizer) if step["type"] == "Replace"]
        fixed = [re.escape(pattern["String"]) for pattern in patterns if pattern.get("String")]
        return dict(run.span() for pattern in fixed for run in re.finditer(pattern, text))

    def _normalize(self, texts: list[str]) -> list[str]:
        if self._pipeline.normalizer is None:
            return texts
        return [bytes(ids).decode() for ids in self._speller.lists(texts)]

    @functools.cached_property
    def _speller(self) -> Backend:
        """tokenizers 1.x cannot run a normalizer alone, but a tokenizer of single bytes shows its output."""
        spec = byte_level_spec({char: byte for byte, char in enumerate(BYTE_ALPHABET)}, [])
        # It is shown one character at a time, so stripping would lose every space.
        steps = [step for step in components(self._pipeline.normalizer) if step["type"] != "Strip"]
        return Backend(spec | {"normalizer": {"type": "Sequence", "normalizers": steps}})

    def _word_starts(self, text: str, ids: list[int]) -> Iterator[bool]:
        pipeline = self._pipeline
        if pipeline.kind in ("ctrl", "other"):
            previous = -1
            for start, end in self._spans(text, ids):
                yield start > previous or text[start - 1 : start] == "\n"
                previous = end
            return
        if pipeline.kind == "clip":
            ends_word = True
            for id in ids:
                yield ends_word or id in pipeline.added
                ends_word = id in pipeline.added or pipeline.tokens[id].endswith(WORD_END)
            return
        # An unknown token is an added one too, but in SentencePiece it is usually part of a word.
        literal = pipeline.backend_tokens.get(pipeline.backend_unknown or -1, "") in text
        whole = pipeline.added.keys() - (set() if literal else {pipeline.backend_unknown})
        if literal and pipeline.kind == "sentencepiece":
            spans = self._spans(text, ids)
            alone = [
                id in whole and pipeline.backend_tokens[id] in text[start:end]
                for id, (start, end) in zip(ids, spans, strict=True)
            ]
        else:
            alone = [id in whole for id in ids]
        for is_added, group in itertools.groupby(zip(alone, ids, strict=True), key=lambda pair: pair[0]):
            run = [id for _, id in group]
            if is_added:
                yield from [True] * len(run)
            elif pipeline.kind == "byte-level":
                yield from _byte_level_word_starts([pipeline.spelling(id) for id in run])
            elif pipeline.kind == "wordpiece":
                yield from (not pipeline.tokens[id].startswith(pipeline.continuation) for id in run)
            else:
                yield from (at == 0 or pipeline.tokens[id][0] == _METASPACE for at, id in enumerate(run))


def _byte_level_word_starts(spellings: list[bytes]) -> Iterator[bool]:
    text = b"".join(spellings).decode(errors="surrogateescape")
    byte_at = [0, *itertools.accumulate(len(char.encode(errors="surrogateescape")) for char in text)]
    starts = {byte_at[word.start()] for word in _BYTE_LEVEL_WORD.finditer("".join(map(_ascii_kin, text)))}
    return (at in starts for at in itertools.accumulate(map(len, spellings[:-1]), initial=0))


def _ascii_kin(char: str) -> str:
    if char.isascii():
        return char
    return "\t" if char.isspace() else {"L": "x", "N": "0"}.get(unicodedata.category(char)[0], "!")


def _trimmed(text: str, start: int, end: int, spaces: str | None) -> Span:
    start = end - len(text[start:end].lstrip(spaces))
    return start, start + len(text[start:end].rstrip(spaces))


def _is_space(char: str) -> bool:
    return char.isspace() and char not in _NOT_SPACES


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char)[0] == "P"


def _is_mark(char: str) -> bool:
    if "\u1160" <= char <= "\u11ff":  # The vowels and last consonants of decomposed Hangul.
        return True
    return char >= "\u0300" and (unicodedata.category(char)[0] == "M" or char in "\u200c\u200d\uff9e\uff9f")
