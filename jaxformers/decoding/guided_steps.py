"""Following grammars through a loop of several steps, which asks the host after each token."""

import numpy as np
from jaxtyping import UInt32

from jaxformers.decoding.rules import Changes, yielding_to
from jaxformers.decoding.scheduler import Chunk
from jaxformers.errors import InputError

# A draft of so many forced tokens gains more than leaving the loop costs.
_WORTH_A_DRAFT = 2


class GuidedSteps:
    """The loop ends wherever the next step needs more than a new mask. The host then plans that one as usual."""

    def __init__(self, chunks: list[Chunk], changes: list[Changes], may_draft: bool) -> None:
        self._requests, self._changes, self._may_draft = [chunk.request for chunk in chunks], changes, may_draft
        self._texts = [chunk.sequence.tokens[:] for chunk in chunks]

    def __call__(self, tokens: list[int], allowed: UInt32[np.ndarray, "rows words"]) -> bool:
        for request, text, token, changes, own in zip(
            self._requests, self._texts, tokens, self._changes, allowed, strict=False
        ):
            if request.guide is None:
                continue
            text.append(token)
            if token in request.job.options.eos_token_id or len(text) >= request.limit:
                return False
            try:
                own[:] = request.guide.allowed(text)
            except InputError:  # The next plan meets it again, and knows whose it is.
                return False
            if not own.any() or yielding_to(own, changes) is not changes:
                return False
            if self._may_draft and np.count_nonzero(own) == 1 and len(request.guide.forced(text)) >= _WORTH_A_DRAFT:
                return False
        return True
