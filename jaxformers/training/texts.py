"""From a column of texts or ids to the rows that a model trains on."""

from dataclasses import dataclass

import numpy as np

from jaxformers.batching.rows import Rows, make_rows, refuse_padding
from jaxformers.errors import InputError, TextTooLong, check_integer, warn_caller
from jaxformers.models.config import Config
from jaxformers.models.embedding import recipe_of
from jaxformers.models.model import Model
from jaxformers.text.codec import Codec
from jaxformers.text.tokenizer import Tokenizer, codec_of


@dataclass(frozen=True)
class TextReader:
    config: Config
    tokenizer: Tokenizer | None
    limit: int
    cuts: bool
    """Whether the caller set the limit, and so asked for longer texts to be cut."""
    verbatim: bool
    """As the first runs were read, whose folders resume bit for bit: nothing is added to the data, or refused in it."""

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer | None, max_length: int | None, verbatim: bool) -> "TextReader":
        if not isinstance(tokenizer, Tokenizer | None):
            raise InputError(f"tokenizer must come from jf.load_tokenizer, not be a {type(tokenizer).__name__}.")
        recipe = recipe_of(model.head) if model.head_name == "embedding" or not verbatim else None
        limit = recipe.max_length if recipe and recipe.max_length else model.config.max_length
        if max_length is not None:
            limit = check_integer("max_length", max_length, 1, model.config.max_length)
        return cls(model.config, tokenizer, limit, verbatim or max_length is not None, verbatim)

    @property
    def codec(self) -> Codec:
        if self.tokenizer is None:
            raise InputError("Training on text needs tokenizer=, from jf.load_tokenizer.")
        return codec_of(self.tokenizer)

    def rows(
        self, texts: list, pairs: list | None = None, *, are_targets: bool = False, end_token: int | None = None
    ) -> Rows:
        """`end_token` follows each text, unless it is there already or the text is cut. Ids are taken as they are."""
        if pairs is None and not any(isinstance(text, str) for text in texts):
            return self.id_rows(texts)
        codec = self.codec.for_targets if are_targets else self.codec
        encoded = codec.encode_rows(texts, pairs, max_length=self.limit)
        self.count_cuts(encoded.truncated, "texts")
        ids = encoded.ids
        if end_token is not None:
            ids = [row if row[-1:] in ([], [end_token]) else [*row, end_token][: self.limit] for row in ids]
        return self._checked(ids, encoded.types)

    def id_rows(self, ids: list, types: list | None = None, *, are_real: bool = False) -> Rows:
        if not (are_real or self.verbatim):
            mend = 'Give only real tokens, or the columns "input_ids" and "attention_mask".'
            refuse_padding(ids, self.config, self.tokenizer, mend)
        return self._checked(ids, types)

    def prompted(self, prompt: str, texts: list) -> list:
        if prompt and not all(isinstance(text, str) for text in texts):
            raise InputError(f"The checkpoint's prompt {prompt!r:.60} cannot be put before token ids. Give the texts.")
        return [prompt + text for text in texts] if prompt else texts

    def count_cuts(self, count: int, kind: str) -> None:
        if count and not self.cuts:
            raise TextTooLong(
                f"{count} of the {kind} are past the model's limit of {self.limit} tokens. "
                f"Split them, or pass max_length={self.limit} to cut them."
            )
        if count:
            warn_caller(f"{count} of the {kind} were cut to {self.limit} tokens.")

    def _checked(self, ids: list, types: list | None) -> Rows:
        rows = make_rows(self.config, ids, types if self.config.type_vocab_size > 1 else None)
        if (unfit := np.flatnonzero((rows.lengths == 0) | (rows.lengths > self.limit))).size:
            row = unfit[0]
            raise InputError(f"Row {row} has {rows.lengths[row]} tokens. Give from 1 to max_length={self.limit}.")
        return rows
