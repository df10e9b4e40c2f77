"""Documents in order of their relevance to a query, by a cross-encoder or a language model."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxformers.errors import CheckpointError, InputError, TextsCut, check_integer, warn_caller
from jaxformers.models.embedding import LogitScore, kind_of
from jaxformers.models.model import Model
from jaxformers.runners.inputs import Pair, one_or_many, require_texts
from jaxformers.runners.logit_scores import Questions, logit_scores
from jaxformers.runners.results import Result, sigmoid
from jaxformers.runners.sequence import SequenceRunner
from jaxformers.text.tokenizer import codec_of

Activation = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


@dataclass(frozen=True, repr=False)
class Ranked(Result):
    """A document's place in the input, and its score."""

    index: int
    score: float


class Reranker(SequenceRunner):
    """Scores documents against a query as sentence-transformers' `CrossEncoder` does.

    >>> reranker = jf.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
    >>> len(reranker.model.config.labels)
    1
    """

    def rerank(self, query: str, documents: Iterable[str], *, top_k: int | None = None) -> list[Ranked]:
        """The documents, or only `top_k` of them, best first. Pairs past the model's limit are cut, with a warning.

        The checkpoint's default prompt, if it has one, goes before the query, or is a language model's instruction.

        >>> reranker = jf.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
        >>> reranker.rerank("Where is Oslo?", ["Cats sleep a lot.", "Oslo is in Norway."])[0].index
        1
        """
        return self._rank(query, documents, top_k, self._activation)

    def _rank(self, query: str, documents: Iterable[str], top_k: int | None, activation: Activation) -> list[Ranked]:
        if top_k is not None:
            top_k = check_integer("top_k", top_k, 1)
        texts, _ = one_or_many(documents)
        require_texts("The query", [query])
        require_texts("Each document", texts)
        pairs = [Pair(query, document) for document in texts]
        kind = kind_of(self._model.head)
        if isinstance(kind, LogitScore) and kind.chat_json is not None:
            found = self._asked(pairs, kind.chat_json)
        else:
            found = self._logits(pairs, paired=True)
        logits = np.array(list(found), np.float64).reshape(-1)
        scores = activation(logits).tolist()
        # Logits set the order, since a sigmoid can round the best documents to one score.
        return [Ranked(index, scores[index]) for index in np.argsort(-logits, kind="stable")[:top_k].tolist()]

    def _asked(self, pairs: list[Pair], chat_json: str) -> Iterator[np.ndarray]:
        codec, limit = codec_of(self._require_tokenizer()), self._limit
        questions = Questions(codec, chat_json, self._model.head.recipe.default_prompt, limit)
        questions.check()
        rows = [questions.ids(pair.first, pair.second) for pair in pairs]
        self._check_cut(cut := sum(is_cut for _, is_cut in rows))
        if cut:
            warn_caller(TextsCut(cut, limit))
        return self._run_inputs(self._program(paired=True), [ids for ids, _ in rows])

    def _program(self, paired: bool) -> functools.partial:
        if isinstance(kind := kind_of(self._model.head), LogitScore):
            return functools.partial(logit_scores, self._flat, words=kind)
        return super()._program(paired)

    def _usual_programs(self) -> list[tuple[functools.partial, bool]]:
        return [(self._program(paired=True), True)]

    def _check_head(self, model: Model, name: str) -> None:
        if isinstance(kind_of(model.head), LogitScore):
            self._activation = _read_activation(model, name)
            return
        super()._check_head(model, name)
        if (count := len(model.config.labels)) != 1:
            raise InputError(
                f"{name} has {count} labels, but jf.Reranker needs a checkpoint with 1 score. "
                "It fits jf.Classifier, which also takes pairs."
            )
        self._activation = _read_activation(model, name)


def rerank_for_protocol(
    reranker: Reranker, query: str, documents: Iterable[str], *, top_k: int | None = None, raw: bool = False
) -> list[Ranked]:
    """Scores from 0 to 1, or else `raw` logits, whichever activation the checkpoint names."""
    return reranker._rank(query, documents, top_k, np.asarray if raw else sigmoid)


def _read_activation(model: Model, name: str) -> Activation:
    config = model.config.to_dict()
    newer = config.get("sentence_transformers")
    path = newer.get("activation_fn") if isinstance(newer, dict) else None
    path = str(path or config.get("sbert_ce_default_activation_function") or "torch.nn.Sigmoid")
    kind = path.rpartition(".")[2]
    if not path.startswith("torch.") or kind not in _ACTIVATIONS:
        raise CheckpointError(
            f"{name} has activation_fn={path!r}, which is not supported. "
            f"Supported: PyTorch's {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[kind]
