"""Classifying by labels that a model was never trained on: each is put to an entailment model as a hypothesis."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxformers.errors import InputError, check_choice
from jaxformers.runners.results import sigmoid, softmax
from jaxformers.text.checks import column_values, is_column


def labels_and_hypotheses(given: Any, template: Any) -> tuple[list[str], list[str]]:
    labels = column_values(given, "candidate_labels") if is_column(given) and not isinstance(given, str) else []
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise InputError(f'candidate_labels is {given!r:.60}. Give a list of texts, such as ["sport", "art"].')
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"candidate_labels holds {repeated[0]!r} twice. Give each once.")
    if not isinstance(template, str) or "{}" not in template:
        raise InputError(f"hypothesis_template={template!r:.60} has no {{}} for the label.")
    return labels, [template.replace("{}", label) for label in labels]


class Candidates:
    def __init__(self, labels: Any, template: Any, multi_label: bool, model_labels: tuple[str, ...]) -> None:
        check_choice("multi_label", multi_label, (True, False))
        self.labels, self.hypotheses = labels_and_hypotheses(labels, template)
        entailing = [index for index, name in enumerate(model_labels) if name.lower().startswith("entail")]
        if not entailing:
            raise InputError(
                "candidate_labels needs a checkpoint with the label 'entailment', such as facebook/bart-large-mnli. "
                f"This one has {', '.join(model_labels[:5])}."
            )
        self._entailment = entailing[0]
        self._independent = multi_label or len(self.labels) == 1

    def scores(self, logits: Float[np.ndarray, "candidates labels"]) -> Float[np.ndarray, " candidates"]:
        if not self._independent:
            return softmax(logits[:, self._entailment])
        contradiction = -1 if self._entailment == 0 else 0  # As transformers takes it.
        return sigmoid(logits[:, self._entailment] - logits[:, contradiction])
