"""Documents in order of their relevance to a query, by a cross-encoder."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from jaxformers.errors import InputError, check_choice
from jaxformers.models.model import Model
from jaxformers.runners.inputs import Pair, one_or_many, require_texts
from jaxformers.runners.results import Result, sigmoid
from jaxformers.runners.runner import Runner, head_outputs

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


@dataclass(frozen=True, repr=False)
class Ranked(Result):
    """A document's place in the input, and its score."""

    index: int
    score: float


class Reranker(Runner):
    """Scores documents against a query as sentence-transformers' `CrossEncoder` does.

    >>> reranker = jf.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
    >>> len(reranker.model.config.labels)
    1
    """

    _head = "sequence-classification"

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """Every document, best first. Pairs past the model's limit are cut, with a warning.

        >>> reranker = jf.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
        >>> reranker.rerank("Where is Oslo?", ["Cats sleep a lot.", "Oslo is in Norway."])[0].index
        1
        """
        texts, _ = one_or_many(documents)
        require_texts("The query", [query])
        require_texts("Each document", texts)
        pairs = (Pair(query, document) for document in texts)
        rows = list(self._run_inputs(functools.partial(head_outputs, self._flat), pairs, self._limit))
        logits = np.array(rows, np.float64).reshape(-1)
        scores = self._activation(logits).tolist()
        # Logits set the order, since a sigmoid can round the best documents to one score.
        return [Ranked(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()]

    def _check_head(self, model: Model, name: str) -> None:
        super()._check_head(model, name)
        if (count := len(model.config.labels)) != 1:
            raise InputError(
                f"{name} has {count} labels, but jf.Reranker needs a checkpoint with 1 score. "
                "It fits jf.Classifier, which also takes pairs."
            )

    @functools.cached_property
    def _activation(self) -> Callable[[np.ndarray], np.ndarray]:
        config = self._model.config.to_dict()
        newer = (config.get("sentence_transformers") or {}).get("activation_fn")
        path = newer or config.get("sbert_ce_default_activation_function")
        name = str(path or "Sigmoid").rpartition(".")[2]
        check_choice("The checkpoint's activation_fn", name, _ACTIVATIONS)
        return _ACTIVATIONS[name]
