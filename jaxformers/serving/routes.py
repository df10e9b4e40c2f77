"""What a protocol says of each of its routes, and what a route's function is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxformers.batching.sharing import Cancelled
from jaxformers.models.embedding import Splade, kind_of
from jaxformers.runners.embedder import Embedder
from jaxformers.runners.runner import Client, R, for_client
from jaxformers.serving.catalog import Catalog
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.settings import Settings

ErrorShape = Callable[[Refusal], Any]


class Work:
    """One request, as its route's function sees it."""

    def __init__(self, catalog: Catalog, settings: Settings, emit: Callable[[Any], None]) -> None:
        self.catalog, self.settings = catalog, settings
        self.emit = emit
        """Sends a server-sent event, named by its "type" if it has one. The first makes the answer a stream."""
        self.is_cancelled = False
        self.model_name = ""
        self.tokens_read = self.tokens_written = 0

    def runner(self, kind: type[R], name: str | None, *, cuts_texts: bool = True) -> R:
        """A model's runner, which counts this request's tokens and stops if it is cancelled."""
        self.model_name, runner = self.catalog.pick(kind, name)
        return for_client(runner, Client(lambda: self.is_cancelled, self._count, cuts_texts, is_remote=True))

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    def _count(self, lengths: Iterable[int]) -> None:
        self.tokens_read += sum(lengths)


def require_dense(embedder: Embedder) -> None:
    if (kind := kind_of(embedder.model.head)) is not None:
        route = "/embed_sparse" if isinstance(kind, Splade) else "/embed_all"
        raise Refusal(424, f"This model gives no single dense vector for a text. Use {route}.", field="model")


class PlainText(str):
    """An answer that is sent as it is, and not as JSON."""


class Embedding(NamedTuple):
    """An answer that still lacks its vectors, which may be computed with other requests'."""

    embedder: Embedder
    inputs: list[Any]
    options: dict[str, Any]
    reply: Callable[[Float[np.ndarray, "texts width"]], Any]

    def alone(self) -> Any:
        return self.reply(self.embedder.embed(self.inputs, **self.options))


@dataclass(frozen=True)
class Post:
    """`answer(body, work)` runs on a thread of its own. It returns the JSON's value, or None if it has streamed."""

    path: str
    body: Any
    answer: Callable[[Any, Work], Any]
    answers: Any
    """The type of that value, for the schema."""
    error_shape: ErrorShape
    too_long: int = 400
    """The protocol's status for a text past the model's limit."""
    is_gathered: bool = False
    """Whether `answer` returns an `Embedding`, and is quick until then."""
    events: str = ""
    """What a stream's events hold, if it may stream."""
    is_upload: bool = False
    """Whether the body is a form with a file. The answer may then be `PlainText`."""


@dataclass(frozen=True)
class Get:
    """`answer(catalog, settings, **parts_of_the_path)` runs on the event loop, so it must be quick."""

    path: str
    answer: Callable[..., Any]
    answers: Any
    error_shape: ErrorShape
    media_type: str = "application/json"
    is_open: bool = False
    """Whether it needs no key."""
