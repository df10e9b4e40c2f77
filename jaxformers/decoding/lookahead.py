"""Planning a step while the last one runs.

A step's logits are left unsampled until the next plan is made, in which each sequence awaits one token. Sampling and
the next step are then started together, and the tokens pass between them on the device. If a token ends its text, the
step after it has computed one row in vain.
"""

from jaxtyping import Array, Float

from jaxformers.decoding import multi_step
from jaxformers.decoding.rules import follows_each_token
from jaxformers.decoding.scheduler import Chunk, LogitRow


def looks_ahead(chunks: list[Chunk], has_loop: bool) -> bool:
    """Whether a step is better left unsampled. Beams cannot be planned before their tokens are known."""
    jobs = {chunk.request.job for chunk in chunks}
    if any(job.options.num_beams > 1 or job.scores_prompts or job.editor or job.runs_alone for job in jobs):
        return False
    if any(job.whole_until is not None for job in jobs):  # The next step's rules follow from this one's token.
        return False
    needs_host = any(follows_each_token(job.options) or job.processors for job in jobs)
    suits_loop = len(chunks) <= multi_step.MOST_ROWS and not needs_host and not any(one.request.guide for one in chunks)
    return not (has_loop and suits_loop)


class Unsampled:
    """A step that has been started."""

    def __init__(self, logits: Float[Array, "rows vocab"], owners: list[LogitRow | None], chunks: list[Chunk]) -> None:
        self.logits, self._owners = logits, owners
        self.jobs = {chunk.request.job for chunk in chunks}

    def owners(self) -> list[LogitRow | None]:
        """Without those that have ended or been cancelled since."""
        return [owner if owner and _goes_on(owner[0]) else None for owner in self._owners]

    def await_tokens(self) -> None:
        for row, owner in enumerate(self.owners()):
            if owner is not None and len(owner[0].sequence.tokens) + 1 < owner[0].request.limit:
                owner[0].sequence.awaited = row


def _goes_on(chunk: Chunk) -> bool:
    return chunk.request.results is None and not chunk.request.job.is_over
