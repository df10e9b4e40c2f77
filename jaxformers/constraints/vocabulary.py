"""A model's tokens as llguidance sees them, and the grammars that have been compiled for them."""

import functools
import threading
from typing import Any

import llguidance

from jaxformers.errors import InputError
from jaxformers.text.codec import Codec

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LOOK_AHEAD = 256


class Vocabulary:
    """Threads may share it. llguidance lets go of the interpreter while it compiles, so the others go on."""

    def __init__(self, codec: Codec, size: int) -> None:
        """`size` is that of the model's table, which may have spare rows."""
        self._codec, self.size = codec, size
        self._lock = threading.Lock()
        self._tokenizer: Any = None
        self.compile = functools.lru_cache(maxsize=16)(self._compile)

    @property
    def is_usable(self) -> bool:
        """Whether a text is its tokens' spellings, end to end."""
        pipeline = self._codec.pipeline
        return pipeline.kind not in ("ctrl", "clip") and not pipeline.backend.rewrites_text

    def tokenizer(self) -> Any:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(self._codec, self.size)))
            return self._tokenizer

    def _compile(self, grammar: str, name: str) -> llguidance.LLMatcher:
        """A matcher to be copied, and never fed."""
        matcher = llguidance.LLMatcher(self.tokenizer(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if faults := [matcher.get_error()] * matcher.is_error() or matcher.get_grammar_warnings():
            raise refusal(name, faults[0])
        return matcher


def refusal(name: str, fault: str) -> InputError:
    if fault.startswith("NoExtension") or "doesn't satisfy the grammar" in fault:
        fault = "no token of this model can go on with it. Its vocabulary may lack a character, as T5's lacks braces."
    reason = fault.removesuffix("<non-verbose/>").partition(" Enable '")[0].strip()
    return InputError(f"{name} cannot be enforced: {reason:.400}")


class _Tokens:
    """What `llguidance.TokenizerWrapper` reads. Its end token is a made-up one, since each call has its own."""

    bos_token_id = None

    def __init__(self, codec: Codec, size: int) -> None:
        self._codec, self.eos_token_id = codec, size
        controls = codec.chats.control_ids.values() if codec.chats.template.stored else ()
        spellings = [codec.spelling(id) for id in range(size)]
        special = {*codec.special_ids, *controls, *(id for id, spelt in enumerate(spellings) if not spelt), size}
        self.special_token_ids = sorted(id for id in special if id <= size)
        self.tokens = [spelt or f"<[{id}]>".encode() for id, spelt in enumerate([*spellings, b""])]
        self._ordinary = {spelt: id for id, spelt in enumerate(spellings) if id not in special}
        self._longest = max(map(len, self._ordinary))

    def __call__(self, whole: bytes) -> list[int]:
        """The tokens for a stretch that the grammar fixes: the tokenizer's own, which the model knows best."""
        text = whole[:_LOOK_AHEAD].decode(errors="ignore")  # It is asked again after each token.
        for lead in ("", "\n"):  # Behind a line end, a text does not gain a space.
            (ids,), own, left = self._codec.bare_ids([lead + text]), [], text.encode()
            while ids and (spelt := self._codec.spelling(ids[-1])) in self._ordinary and left.endswith(spelt):
                own.append(self._ordinary[spelt])
                left, _ = left.removesuffix(spelt), ids.pop()
            if not left:
                return own[::-1]
        return self._greedy(text.encode())

    def _greedy(self, text: bytes) -> list[int]:
        ids, at = [], 0
        while spelt := next(
            (one for n in range(self._longest, 0, -1) if (one := text[at : at + n]) in self._ordinary), b""
        ):
            ids.append(self._ordinary[spelt])
            at += len(spelt)
        return ids
