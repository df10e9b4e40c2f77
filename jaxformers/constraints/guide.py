"""Following one request's text through its grammar."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from jaxformers.constraints.vocabulary import refusal


class Guide:
    """Each question brings the whole text, so drafts, beams and preemptions need no care of their own."""

    def __init__(self, compiled: Any, name: str, vocab: int, start: int, ends: Sequence[int]) -> None:
        """The grammar begins at the text's token `start`. `ends` are allowed wherever it is met, and nowhere else."""
        self._compiled, self._name, self._vocab, self._start, self._ends = compiled, name, vocab, start, ends
        self._matcher: Any = None
        self._fed = array.array("i")

    def allowed(self, tokens: array.array) -> UInt32[np.ndarray, " words"]:
        """A bit for each token that may come next. There is none only after a complete text with no end token."""
        is_met, bits = self._continuations(tokens)
        for token in self._ends if is_met else ():
            bits[token // 32] |= np.uint32(1 << token % 32)
        if not (is_met or bits.any()):
            raise refusal(self._name, self._matcher.get_error() or "NoExtension")
        return bits[: -(-self._vocab // 32)]

    def is_complete(self, tokens: array.array) -> bool:
        """Whether the grammar is met, and allows nothing more."""
        return (
            len(tokens) >= self._start
            and self._after(tokens).is_accepting()
            and not self._continuations(tokens)[1].any()
        )

    def _continuations(self, tokens: array.array) -> tuple[bool, np.ndarray]:
        """Whether the grammar is met, and the bits of the tokens that go on with it."""
        matcher = self._after(tokens)
        is_met, bits = matcher.is_accepting(), np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
        for token in (*self._ends, self._vocab):
            bits[token // 32] &= ~np.uint32(1 << token % 32)
        return is_met, bits

    def forced(self, tokens: array.array) -> list[int]:
        """The next tokens, for as long as there is no choice."""
        return self._after(tokens).compute_ff_tokens()

    def allowed_start(self, tokens: array.array, draft: Sequence[int]) -> Sequence[int]:
        """As much of a draft as the grammar allows."""
        draft = draft[: next((place for place, token in enumerate(draft) if token in self._ends), len(draft))]
        return draft[: self._after(tokens).validate_tokens(list(draft))] if draft and len(tokens) >= self._start else ()

    def _after(self, tokens: array.array) -> Any:
        # Taken away while it changes, so that Ctrl-C cannot leave it at odds with `_fed`.
        matcher, self._matcher, fed, text = self._matcher, None, self._fed, tokens[self._start :]
        common = min(len(fed), len(text))
        while fed[:common] != text[:common]:
            common -= 1
        if matcher is None or (common < len(fed) and not matcher.rollback(len(fed) - common)):
            matcher, common = self._compiled.deep_copy(), 0
        matcher.consume_tokens(text[common:].tolist())
        self._fed, self._matcher = text, matcher
        return matcher
