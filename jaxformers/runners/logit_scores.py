"""Reranking with a language model, which is asked whether a document fits and may answer with one of two words."""

import functools
import json

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxformers.batching.packing import Packed
from jaxformers.errors import CheckpointError
from jaxformers.layers.context import Context
from jaxformers.models.embedding import LogitScore
from jaxformers.models.forward import run
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.text.codec import Codec


class Questions:
    """A pair as the chat template writes it, which knows the roles "query" and "document"."""

    def __init__(self, codec: Codec, chat_json: str, prompt: str, limit: int) -> None:
        self._codec, self._variables, self._limit = codec, json.loads(chat_json), limit
        self._opens_reply = bool(self._variables.pop("add_generation_prompt", False))
        self._system = [{"role": "system", "content": prompt}] if prompt else []

    def ids(self, query: str, document: str) -> tuple[list[int], bool]:
        """With whether it was cut. The template's ending stays, since the answer follows it."""
        ids = self._whole(query, document)
        if len(ids) <= self._limit:
            return ids, False
        if self._codec.conventions.cuts_left:
            return ids[-self._limit :], True
        ending = self._ending[-self._limit :]
        return ids[: self._limit - len(ending)] + ending, True

    @functools.cached_property
    def _ending(self) -> list[int]:
        one, other = (self._whole(text, text)[::-1] for text in ("0", "1 2 3 4"))
        length = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        return one[:length][::-1]

    def check(self) -> None:
        """A template for chats would pass over both texts, and give every document one score."""
        plain = self._whole("a", "a")
        if plain in (self._whole("b", "a"), self._whole("a", "b")):
            raise CheckpointError('The chat template does not write the messages "query" and "document".')

    def _whole(self, query: str, document: str) -> list[int]:
        messages = [*self._system, {"role": "query", "content": query}, {"role": "document", "content": document}]
        return self._codec.chats.encode(messages, self._opens_reply, False, self._variables).ids


@Program
def logit_scores(flat: FlatModel, packed: Packed, *, words: LogitScore) -> Float[Array, "rows 1"]:
    model, only = flat.model, [words.true_token] + ([] if words.false_token is None else [words.false_token])
    last = run(model, packed.tokens(), select="last", reads_hidden=False, skips_padding=True).selected
    logits = model.head.score(last, model.backbone.words, Context(model.implementation, model.mesh), jnp.int32(only))
    return logits[:, :1] - logits[:, 1:].sum(1, keepdims=True)
