"""The span of a context that answers a question."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.errors import InputError
from jaxformers.runners.inputs import Pair, one_or_many, require_texts
from jaxformers.runners.results import Mark, Result, highlighted, softmax
from jaxformers.runners.windowed import Document, WindowedRunner, WindowLogits
from jaxformers.text.tokenizer import codec_of
from jaxformers.text.windows import ANSWER_WINDOW, answer_overlap

# In tokens, as in BERT's SQuAD recipe, which most checkpoints were trained by.
_LONGEST_ANSWER = 30
_SHOWN_CHARACTERS = 400  # On each side of an answer in a notebook.


@dataclass(frozen=True, repr=False)
class Answer(Result):
    """Whole words of the context, which `start` and `end` slice. `score` is the span's probability."""

    text: str
    start: int
    end: int
    score: float

    # Not a field, so that it stays out of comparisons and `dataclasses.asdict`.
    _context = ""

    def _repr_html_(self) -> str:
        first, stop = max(self.start - _SHOWN_CHARACTERS, 0), self.end + _SHOWN_CHARACTERS
        before = "\u2026" * (0 < first < len(self._context)) + self._context[first : self.start]
        after = self._context[self.end : stop] + "\u2026" * (stop < len(self._context))
        return highlighted(before + self.text + after, [Mark(len(before), len(before + self.text), "", self.score)])


class Answerer(WindowedRunner):
    """Answers a question with a span of a context of any length.

    >>> answerer = jf.Answerer("distilbert/distilbert-base-cased-distilled-squad")
    >>> answerer.model.head_name
    'question-answering'
    """

    _head = "question-answering"
    _outputs = ("start_logits", "end_logits")

    def answer(self, question: str | Iterable[str], context: str | Iterable[str]) -> Any:
        """The best span of up to 30 tokens. A context with no words gives an empty answer, with score 0.

        Given several questions, several contexts, or as many of each, it returns a list of answers.

        >>> answerer = jf.Answerer("distilbert/distilbert-base-cased-distilled-squad")
        >>> answerer.answer("Where did Ada live?", "Ada Lovelace lived in London.").text
        'London'
        """
        (questions, one_question), (contexts, one_context) = one_or_many(question), one_or_many(context)
        require_texts("The question", questions)
        require_texts("The context", contexts)
        if one_question:
            questions *= len(contexts)
        elif one_context:
            contexts *= len(questions)
        if len(questions) != len(contexts):
            raise InputError(f"There are {len(questions)} questions but {len(contexts)} contexts. Give one for each.")
        answers = list(self._answers(list(map(Pair, questions, contexts))))
        return answers[0] if one_question and one_context else answers

    def _answers(self, pairs: list[Pair]) -> Iterator[Answer]:
        for document, logits in self._run_documents(pairs, self._with_question):
            answer = self._best(document, logits) if document.words else Answer("", 0, 0, 0.0)
            object.__setattr__(answer, "_context", document.text)
            yield answer

    def _with_question(self, pair: Pair) -> Document:
        window = self._max_length or min(ANSWER_WINDOW, self._limit)
        taken = len(self._require_tokenizer().encode(pair.first, ""))
        if taken > (most := window * 3 // 4):
            raise InputError(
                f"The question {pair.first[:40]!r}... takes {taken} tokens, but the limit is {most}. "
                "Shorten it, and check that it has not changed places with the context."
            )
        stride = answer_overlap(window - taken)
        return self._document(pair.second, question=pair.first, max_length=window, stride=stride)

    def _best(self, document: Document, logits: WindowLogits) -> Answer:
        text, cover, words = document
        contexts = [window[cover.lead :][: len(held)] for window, held in zip(logits, cover.ranges, strict=True)]
        # Windows compete by logits. Probabilities sum to 1 even in a window that holds no answer.
        spans = [_best_span(context) for context in contexts]
        at = max(range(len(spans)), key=lambda index: spans[index][0])
        _, first, last = spans[at]

        # A model points at [CLS] when it sees no answer, so that place takes its share of the probability.
        has_class_token = cover.lead > 0 and cover.windows[at].ids[0] in codec_of(self._require_tokenizer()).special_ids
        starts, ends = softmax(np.concatenate([contexts[at], logits[at][: int(has_class_token)]]).T)

        first_tokens = [word.token for word in words]
        opening, closing = (
            words[max(bisect.bisect_right(first_tokens, cover.ranges[at][token]) - 1, 0)] for token in (first, last)
        )
        return Answer(text[opening.start : closing.end], opening.start, closing.end, float(starts[first] * ends[last]))


def _best_span(logits: Float[np.ndarray, "tokens 2"]) -> tuple[float, int, int]:
    """The highest sum of a start and an end logit, with its first and last token."""
    ends = np.pad(logits[:, 1], (0, _LONGEST_ANSWER - 1), constant_values=-np.inf)
    sums = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, _LONGEST_ANSWER)
    first, further = divmod(int(sums.argmax()), _LONGEST_ANSWER)
    return float(sums[first, further]), first, first + further
