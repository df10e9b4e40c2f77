"""Turning generated tokens into text, piece by piece, so that a stream joins to the one-shot text."""

import codecs
from collections.abc import Collection, Sequence

from jaxformers.text.tokenizer import Tokenizer, clean_spaces, codec_of

_CLEANING_REACH = 6  # Later text can remove a space this far back, as in " n ' t".


class Transcript:
    """Holds back whatever later tokens could still change: half a character, or the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, unspelt: Collection[int], stop_strings: Sequence[str], begins_text: bool = False
    ) -> None:
        """`begins_text` is for a reply, which continues no text and so needs no space before it."""
        self._codec, self._unspelt, self._stops = codec_of(tokenizer), unspelt, stop_strings
        self._drops_space = begins_text and self._codec.pipeline.drops_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held, self.has_stopped = "", False
        self.length = 0
        """Of all that has been decoded, settled or not."""

    def add(self, token_ids: Sequence[int], *, final: bool) -> str:
        """The text that is settled by these further tokens."""
        if self.has_stopped:
            return ""
        spelt = b"".join(self._codec.spelling(token) for token in token_ids if token not in self._unspelt)
        if self._drops_space and spelt:
            spelt, self._drops_space = spelt.removeprefix(b" "), False
        text = self._held + self._decoder.decode(spelt, final)
        self.length += len(text) - len(self._held)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.has_stopped = bool(found)
        settled = text[: min(found) if found else len(text) if final else self._start_of_possible_stop(text)]
        if self._codec.spaces_after_words:
            settled = settled.removesuffix(" ")
        self._held = text[len(settled) :]
        return settled

    def _start_of_possible_stop(self, text: str) -> int:
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        starts = (at for at in range(earliest, len(text)) if any(s.startswith(text[at:]) for s in self._stops))
        return next(starts, len(text))


class Answer(Transcript):
    """An encoder-decoder's text, which is its tokenizer's `decode` without special tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        unspelt: Collection[int],
        stop_strings: Sequence[str],
        begins_text: bool = True,
        tidies: bool = True,
    ) -> None:
        """`tidies` is False for a text whose spaces a grammar has chosen."""
        super().__init__(tokenizer, {*unspelt, *codec_of(tokenizer).special_ids}, stop_strings, begins_text)
        self._whole, self._told, self._cleans = "", 0, tidies and self._codec.conventions.cleans_spaces

    def add(self, token_ids: Sequence[int], *, final: bool) -> str:
        settled = super().add(token_ids, final=final)
        if not self._cleans:
            return settled
        self._whole += settled
        cleaned, told = clean_spaces(self._whole), self._told
        self._told = len(cleaned) if final or self.has_stopped else max(len(cleaned) - _CLEANING_REACH, told)
        return cleaned[told : self._told]


class WholeAnswer(Transcript):
    """For a tokenizer whose rules may rewrite any stretch of the text, which is thus settled only at its end."""

    def __init__(self, tokenizer: Tokenizer, unspelt: Collection[int]) -> None:
        super().__init__(tokenizer, {*unspelt, *codec_of(tokenizer).special_ids}, ())
        self._ids: list[int] = []

    def add(self, token_ids: Sequence[int], *, final: bool) -> str:
        self._ids += [token for token in token_ids if token not in self._unspelt]
        if not final or self.has_stopped:
            return ""
        self.has_stopped = True
        text = self._codec.for_targets.pipeline.decode(self._ids)
        return clean_spaces(text) if self._codec.conventions.cleans_spaces else text
