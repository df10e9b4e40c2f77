"""Entities with their places in the text."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxformers.runners.inputs import one_or_many, require_texts
from jaxformers.runners.results import Mark, Result, highlighted, softmax
from jaxformers.runners.windowed import Document, WindowedRunner, WindowLogits
from jaxformers.text.windows import Cover
from jaxformers.text.words import Word

# BIO, BIOES and BILOU: a word begins, is inside, ends (last), or is a single (unit) entity.
_PREFIXED = re.compile(r"([BIELSU])-(.+)", re.DOTALL)
_OUTSIDE = "O"


@dataclass(frozen=True, repr=False)
class Entity(Result):
    """Whole words with one label. `start` and `end` slice the tagged text; `score` is the words' mean."""

    label: str
    text: str
    start: int
    end: int
    score: float


class _Entities(list[Entity]):
    """A list that a notebook shows as highlighted text."""

    def __init__(self, entities: Iterable[Entity] = (), text: str = "") -> None:
        super().__init__(entities)
        self._text = text

    def _repr_html_(self) -> str:
        return highlighted(self._text, (Mark(one.start, one.end, one.label, one.score) for one in self))


class _TaggedTexts(list[list[Entity]]):
    def _repr_html_(self) -> str:
        return "".join(entities._repr_html_() for entities in self if isinstance(entities, _Entities))


class Tagger(WindowedRunner):
    """Finds entities in texts of any length.

    >>> tagger = jf.Tagger("dslim/bert-base-NER")
    >>> "B-PER" in tagger.model.config.labels
    True
    """

    _head = "token-classification"
    _outputs = ("logits",)

    def tag(self, texts: str | Iterable[str]) -> list[Entity] | list[list[Entity]]:
        """Each text's entities, in order. A word takes the label of its first token.

        >>> tagger = jf.Tagger("dslim/bert-base-NER")
        >>> [(entity.label, entity.text) for entity in tagger.tag("Ada Lovelace lived in London.")]
        [('PER', 'Ada Lovelace'), ('LOC', 'London')]
        """
        inputs, single = one_or_many(texts)
        require_texts("What is tagged", inputs)
        results = _TaggedTexts(self._entities(inputs))
        return results[0] if single else results

    def _entities(self, texts: list[str]) -> Iterator[list[Entity]]:
        def to_document(text: str) -> Document:
            return self._document(text, max_length=self._limit, stride=self._limit // 4)

        for document, logits in self._run_documents(texts, to_document):
            firsts = _stitched(document.cover, logits)[[word.token for word in document.words]]
            labels = [self._model.config.labels[index] for index in firsts.argmax(-1)]
            yield _Entities(_grouped(document, labels, softmax(firsts).max(-1).tolist()), document.text)


def _stitched(cover: Cover, logits: WindowLogits) -> Float[np.ndarray, "tokens labels"]:
    """Each token's logits from the window where it is furthest from an edge, so none is tagged twice."""
    cuts = [0, *((one.stop + after.start) // 2 for one, after in itertools.pairwise(cover.ranges)), len(cover.spans)]
    return np.concatenate(
        [
            window[cover.lead :][first - held.start : stop - held.start]
            for window, held, (first, stop) in zip(logits, cover.ranges, itertools.pairwise(cuts), strict=True)
        ]
    )


def _grouped(document: Document, labels: list[str], scores: list[float]) -> Iterator[Entity]:
    groups: list[tuple[str, list[Word], list[float]]] = []
    unfinished = None
    for word, label, score in zip(document.words, labels, scores, strict=True):
        prefix, kind = match.groups() if (match := _PREFIXED.fullmatch(label)) else ("I", label)
        if prefix in "BSU" or kind != unfinished:
            groups.append((kind, [], []))
        groups[-1][1].append(word)
        groups[-1][2].append(score)
        unfinished = kind if prefix in "BI" else None
    for kind, words, word_scores in groups:
        if kind != _OUTSIDE:
            start, end = words[0].start, words[-1].end
            yield Entity(kind, document.text[start:end], start, end, statistics.fmean(word_scores))
