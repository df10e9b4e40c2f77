"""The likeliest tokens for each mask in a text."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxformers.batching.packing import Packed
from jaxformers.batching.rows import make_rows
from jaxformers.batching.running import chunks
from jaxformers.errors import InputError, check_integer
from jaxformers.models.forward import run, word_logits
from jaxformers.models.inputs import too_long
from jaxformers.models.placement import own_mesh
from jaxformers.programs.program import Program
from jaxformers.programs.signatures import FlatModel
from jaxformers.runners.inputs import one_or_many, require_texts
from jaxformers.runners.results import Result
from jaxformers.runners.runner import Runner
from jaxformers.text.tokenizer import codec_of

# Small chunks, since every token's hidden state is held until its chunk is done.
_CHUNK_CHARACTERS, _CHUNK_ROWS = 20_000, 256
# Masks are scored in blocks of one size, which compiles once.
_MASKS_AT_ONCE = 16
_TOP_K = 5


@dataclass(frozen=True, repr=False)
class Candidate(Result):
    """A token as text, and its probability.

    >>> jf.Candidate("paris", 0.416789)
    Candidate(token='paris', score=0.4168)
    """

    token: str
    score: float


class MaskFiller(Runner):
    """Predicts masked tokens.

    >>> filler = jf.MaskFiller("google-bert/bert-base-uncased")
    >>> filler.tokenizer.decode([filler.tokenizer.mask_token_id])
    '[MASK]'
    """

    _head = "masked-lm"
    _cuts_nothing = True

    def fill(self, text: str | Iterable[str], top_k: int = _TOP_K) -> Any:
        """For each mask, its `top_k` candidates, best first. Each is predicted with the other masks in place.

        Given several texts, it returns that for each. A blank one among them has no masks.

        >>> filler = jf.MaskFiller("google-bert/bert-base-uncased")
        >>> filler.fill("The capital of France is [MASK].")[0][0].token
        'paris'
        """
        texts, single = one_or_many(text)
        require_texts("What is filled", texts)
        if single and not texts[0].strip():
            raise self._no_mask(texts[0])
        self._refuse_far_too_long(texts)
        with self._progress(len(texts)) as advance:
            results = list(self._fills(texts, top_k, advance))
        return results[0] if single else results

    def warm_up(self) -> None:
        """Compile now what calls with the default `top_k` would stop to compile."""
        super().warm_up()
        config = self._model.config
        known = min(config.vocab_size, self._require_tokenizer().vocab_size)
        next(self._candidates(np.zeros((1, config.hidden_size), np.float32), _TOP_K, known))

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(functools.partial(_hidden_states, self._flat), False)]

    def _fills(
        self, texts: Iterable[str], top_k: int, advance: Callable[[int], object]
    ) -> Iterator[list[list[Candidate]]]:
        config, tokenizer = self._model.config, self._require_tokenizer()
        # Some tables are padded with rows that no token has.
        known = min(config.vocab_size, tokenizer.vocab_size)
        top_k = check_integer("top_k", top_k, 1, known)
        program = functools.partial(_hidden_states, self._flat)
        for chunk in chunks(texts, len, _CHUNK_CHARACTERS, _CHUNK_ROWS):
            rows = codec_of(tokenizer).encode_rows(chunk).ids
            places = [self._mask_places(text, ids) for text, ids in zip(chunk, rows, strict=True)]
            states = self._run_rows(program, make_rows(config, rows), per_token=True, advance=advance)
            at_masks = np.concatenate([hidden[masks] for hidden, masks in zip(states, places, strict=True)])
            candidates = self._candidates(at_masks, top_k, known)
            yield from (list(itertools.islice(candidates, len(masks))) for masks in places)

    def _mask_places(self, text: str, ids: list[int]) -> list[int]:
        mask = self._require_tokenizer().mask_token_id
        places = [place for place, id in enumerate(ids) if id == mask]
        if not places and text.strip():
            raise self._no_mask(text)
        if len(ids) > self._model.config.max_length:
            raise too_long(f"The text {text[:40]!r}...", len(ids), self._model.config.max_length)
        return places

    def _no_mask(self, text: str) -> InputError:
        tokenizer = self._require_tokenizer()
        if tokenizer.mask_token_id is None:
            return InputError("This tokenizer has no mask token. Pass the model's own as tokenizer=.")
        mask = tokenizer.decode([tokenizer.mask_token_id])
        if mask in text:
            return InputError(f"This tokenizer reads {mask} as plain text, as its split_special_tokens setting asks.")
        return InputError(f"The text {text[:60]!r} has no mask. Write {mask} where a token is missing.")

    def _candidates(
        self, states: Float[np.ndarray, "masks width"], top_k: int, known: int
    ) -> Iterator[list[Candidate]]:
        decode = self._require_tokenizer().decode
        for start in range(0, len(states), _MASKS_AT_ONCE):
            block = states[start : start + _MASKS_AT_ONCE]
            padded = np.pad(block, ((0, _MASKS_AT_ONCE - len(block)), (0, 0)))
            with own_mesh(self._model):
                best = _likeliest(self._flat, padded, top_k=top_k, known=known)
            scores, ids = (np.asarray(x)[: len(block)].tolist() for x in best)
            for mask_ids, mask_scores in zip(ids, scores, strict=True):
                yield [Candidate(decode([id]), score) for id, score in zip(mask_ids, mask_scores, strict=True)]


@Program
def _hidden_states(flat: FlatModel, packed: Packed) -> Float[Array, "lines length width"]:
    return run(flat.model, packed.tokens()).hidden


@Program
def _likeliest(
    flat: FlatModel, states: Float[Array, "masks width"], *, top_k: int, known: int
) -> tuple[Float[Array, "masks top_k"], Int[Array, "masks top_k"]]:
    return jax.lax.top_k(jax.nn.softmax(word_logits(flat.model, states))[:, :known], top_k)
