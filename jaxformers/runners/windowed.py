"""Running documents of any length, as overlapping windows packed together."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from jaxformers.batching.rows import Rows
from jaxformers.batching.running import prefetch
from jaxformers.runners.inputs import in_chunks
from jaxformers.runners.runner import Runner, head_outputs
from jaxformers.text.tokenizer import codec_of
from jaxformers.text.windows import Cover
from jaxformers.text.words import Word

T = TypeVar("T")

WindowLogits = list[Float[np.ndarray, "length classes"]]


class Document(NamedTuple):
    text: str
    cover: Cover
    words: list[Word]


class WindowedRunner(Runner):
    _outputs: ClassVar[tuple[str, ...]]

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(self._program(), True)]

    def _program(self) -> functools.partial:
        return functools.partial(head_outputs, self._flat, names=self._outputs)

    def _document(self, text: str, *, question: str | None = None, max_length: int, stride: int) -> Document:
        tokenizer = self._require_tokenizer()
        first, second = (text, None) if question is None else (question, text)
        cover = codec_of(tokenizer).cover(first, second, max_length, stride)
        return Document(text, cover, codec_of(tokenizer).words(text, cover.spans))

    def _run_documents(
        self, inputs: Sequence[T], to_document: Callable[[T], Document]
    ) -> Iterator[tuple[Document, WindowLogits]]:
        """Each input's document, with the head's outputs for each of its windows."""

        def prepare(chunk: list[T]) -> tuple[list[Document], Rows]:
            documents = list(map(to_document, chunk))
            windows = [window for document in documents for window in document.cover.windows]
            return documents, self._pair_rows([w.ids for w in windows], [w.token_type_ids for w in windows])

        with self._progress(len(inputs)) as advance:
            for documents, rows in prefetch(prepare, in_chunks(inputs)):
                logits = iter(self._run_rows(self._program(), rows, per_token=True))
                advance(len(documents))
                for document in documents:
                    yield document, list(itertools.islice(logits, len(document.cover.windows)))
