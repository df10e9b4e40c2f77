"""A label for each text, pair of texts or image."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.errors import InputError
from jaxformers.models.model import Model, matching_logits
from jaxformers.runners.images import ImageReader, require_images
from jaxformers.runners.inputs import Pair, one_or_many, require_texts
from jaxformers.runners.results import Result, sigmoid, softmax
from jaxformers.runners.runner import head_outputs
from jaxformers.runners.sequence import SequenceRunner
from jaxformers.runners.zero_shot import Candidates, labels_and_hypotheses

_HYPOTHESIS, _CAPTION = "This example is {}.", "This is a photo of {}."


@dataclass(frozen=True, repr=False)
class Classification(Result):
    """The best label with its score, and every label's score in the checkpoint's order."""

    label: str
    score: float
    scores: dict[str, float]


class Classifier(SequenceRunner):
    """Classifies texts, pairs or images, with the checkpoint's labels.

    >>> classifier = jf.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    >>> classifier.model.config.labels
    ('NEGATIVE', 'POSITIVE')
    """

    _reads = ("input_ids", "pixel_values")

    def _check_head(self, model: Model, name: str) -> None:
        if model.head_name != "image-classification" and model.vision is None:
            super()._check_head(model, name)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        if self._model.vision is None:
            return super()._usual_programs()
        return [(functools.partial(head_outputs, self._flat, names=("embedding",)), False)]

    def classify(
        self,
        texts: Any,
        pairs: str | Iterable[str] | None = None,
        *,
        candidate_labels: Iterable[str] | None = None,
        hypothesis_template: str = _HYPOTHESIS,
        multi_label: bool = False,
    ) -> Classification | list[Classification]:
        """One result a text, in input order. Rows past the model's limit are cut, with a warning.

        Scores are a softmax; a sigmoid for a multi-label checkpoint or one with a single label; and the
        raw outputs for a regression. An image is a `pathlib.Path` or a PIL image.

        Args:
            pairs: The second text for each of `texts`, such as the hypothesis for a premise. A cross-encoder's
                default prompt then goes before the first.
            candidate_labels: Your own labels, for an entailment checkpoint or CLIP. Each goes into the `{}` of
                `hypothesis_template`, which for CLIP is "This is a photo of {}." by default. Their scores sum to 1,
                or with `multi_label` each stands alone.

        >>> classifier = jf.Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        >>> classifier.classify("A quiet, moving film.").label
        'POSITIVE'
        """
        if self._images is not None:
            images, single = self._images.listed(texts)
            require_images(images)
            if pairs is not None or multi_label:
                raise InputError("pairs and multi_label are for texts. Leave them out for images.")
            results = self._of_images(self._images, images, candidate_labels, hypothesis_template)
            return results[0] if single else results
        inputs, single = self._inputs(texts)
        for item in inputs:
            if isinstance(item, list | tuple) and item and isinstance(item[0], str):
                raise InputError(f"{item!r:.60} is not one text. Give pairs as two lists: classify(texts, pairs).")
        if candidate_labels is not None:
            if pairs is not None:
                raise InputError("With candidate_labels, each text's pair is a hypothesis. Leave pairs out.")
            candidates = Candidates(candidate_labels, hypothesis_template, multi_label, self._model.config.labels)
            results = self._zero_shot(inputs, candidates)
            return results[0] if single else results
        if multi_label or hypothesis_template != _HYPOTHESIS:
            raise InputError("hypothesis_template and multi_label apply only with candidate_labels.")
        results = self._classify(inputs, pairs, self._model.config.problem_type)
        return results[0] if single else results

    def _classify(self, inputs: list[Any], pairs: Any, problem: str | None) -> list[Classification]:
        if pairs is not None:
            seconds, _ = one_or_many(pairs)
            if len(seconds) != len(inputs):
                raise InputError(f"There are {len(inputs)} texts but {len(seconds)} pairs. Give one for each text.")
            require_texts("Each half of a pair", inputs)
            require_texts("Each half of a pair", seconds)
            inputs = list(map(Pair, inputs, seconds))
        return [self._classification(row, problem) for row in self._logits(inputs, paired=pairs is not None)]

    def _zero_shot(self, texts: list[Any], candidates: Candidates) -> list[Classification]:
        require_texts("With candidate_labels, each input", texts)
        pairs = [Pair(text, hypothesis) for text in texts for hypothesis in candidates.hypotheses]
        logits, labels = list(self._logits(pairs, paired=True, truncation="only_first")), candidates.labels
        starts = range(0, len(logits), len(labels))
        return [_best_of(labels, candidates.scores(np.stack(logits[start : start + len(labels)]))) for start in starts]

    def _of_images(self, reader: ImageReader, images: list[Any], given: Any, template: str) -> list[Classification]:
        model = self._model
        if model.vision is None:
            if given is not None or template != _HYPOTHESIS:
                raise InputError("Labels of your own for images need CLIP, such as openai/clip-vit-base-patch32.")
            return [self._classification(logits, model.config.problem_type) for logits in reader.results(images)]
        if given is None:
            raise InputError('CLIP has no labels of its own. Give candidate_labels, such as ["a cat", "a dog"].')
        labels, captions = labels_and_hypotheses(given, _CAPTION if template == _HYPOTHESIS else template)
        texts = np.stack(list(self._run_inputs(self._usual_programs()[0][0], captions)))
        return [
            _best_of(labels, softmax(np.asarray(matching_logits(model, one, texts)))) for one in reader.results(images)
        ]

    def _classification(self, logits: Float[np.ndarray, " labels"], problem: str | None) -> Classification:
        labels = self._model.config.labels
        if problem == "regression":
            scores = logits.tolist()
        else:
            independent = problem == "multi_label_classification" or len(labels) == 1
            scores = (sigmoid if independent else softmax)(logits).tolist()
        best = int(logits.argmax())
        return Classification(labels[best], scores[best], dict(zip(labels, scores, strict=True)))


def _best_of(labels: list[str], scores: Float[np.ndarray, " labels"]) -> Classification:
    best = int(scores.argmax())
    return Classification(labels[best], float(scores[best]), dict(zip(labels, scores.tolist(), strict=True)))


def raw_scores(
    classifier: Classifier, texts: Iterable[str], pairs: Iterable[str] | None = None
) -> list[Classification]:
    """Like `classify`, with the logits as scores."""
    return classifier._classify(list(texts), pairs, "regression")
