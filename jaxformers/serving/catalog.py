"""The models that were loaded at the start. A request's model name is only ever looked up here."""

from collections.abc import Mapping
from typing import cast

from jaxformers.checkpoints.reading.loading import open_checkpoint
from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import open_source
from jaxformers.models.registry import ARCHITECTURES
from jaxformers.runners.classifier import Classifier
from jaxformers.runners.embedder import Embedder
from jaxformers.runners.generator import Generator
from jaxformers.runners.reranker import Reranker
from jaxformers.runners.runner import R, Runner
from jaxformers.runners.transcriber import Transcriber
from jaxformers.serving.refusals import Refusal
from jaxformers.text.tokenizer import Tokenizer

_KINDS = {Embedder: "embedding model", Generator: "language model", Reranker: "reranker", Classifier: "classifier"}
_KINDS |= {Transcriber: "speech model", Runner: "model"}


def runner_kind(source: str) -> type[Runner]:
    """The runner that serves a checkpoint, found without reading its weights."""
    checkpoint = open_checkpoint(open_source(source))
    head = checkpoint.recipe_head or checkpoint.head
    reads = ARCHITECTURES[checkpoint.config.model_type].reads
    if reads == "input_features":
        return Transcriber
    if reads == "pixel_values":
        raise CheckpointError(f"{source} reads images, and no route takes those.")
    if head == "embedding" or checkpoint.recipe_head == "masked-lm":
        return Embedder
    if checkpoint.recipe_head == "causal-lm":
        return Reranker
    if head in ("causal-lm", "seq2seq-lm"):
        return Generator
    if head == "sequence-classification":
        return Reranker if len(checkpoint.config.labels) == 1 else Classifier
    has = f"the {head!r} head" if head else "no head and no sentence-transformers recipe"
    raise CheckpointError(
        f"{source} has {has}, so no route fits it. "
        "The server takes embedding models, language models, Whisper, rerankers and classifiers of whole texts."
    )


def tokenizer_of(runner: Runner, name: str = "This model") -> Tokenizer:
    if runner.tokenizer is None:
        raise CheckpointError(f"{name} has no tokenizer to serve with. Put its files in the model's folder.")
    return runner.tokenizer


class Catalog:
    def __init__(self, runners: Mapping[str, Runner], aliases: Mapping[str, str]) -> None:
        self.runners = dict(runners)
        self.names = {**{name: name for name in runners}, **aliases}
        """Each name that a request may give, with its model's own."""
        for name, runner in runners.items():
            tokenizer_of(runner, name)

    @property
    def main_name(self) -> str:
        """Of the first model that writes no text, if there is one."""
        return min(self.runners, key=lambda name: isinstance(self.runners[name], Generator | Transcriber))

    def has(self, kind: type[Runner]) -> bool:
        return any(isinstance(runner, kind) for runner in self.runners.values())

    def named(self, name: str) -> Runner:
        return self.runners[self.names[name]]

    def pick(self, kind: type[R], name: str | None) -> tuple[str, R]:
        """The model of that name, or the first of its kind if none is named."""
        fitting = [known for known in self.names if isinstance(self.named(known), kind)]
        if fitting and (not name or name in fitting):
            chosen = name or fitting[0]
            return self.names[chosen], cast(R, self.named(chosen))
        if fitting:
            message = (
                f"This server has no {_KINDS[kind]} named {name!r:.100}. Choose from {', '.join(fitting)}, "
                "or start it with --alias NAME=MODEL."
            )
        else:
            message = f"This server has no {_KINDS[kind]}. It serves {', '.join(self.names)}."
        raise Refusal(404, message, field="model", code="model_not_found")
