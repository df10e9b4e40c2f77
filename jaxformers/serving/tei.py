"""The protocol of Text Embeddings Inference, with the forms that huggingface_hub's `InferenceClient` sends to `/`."""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, ValidationError

from jaxformers import __version__
from jaxformers.models.embedding import Colbert, Splade, kind_of, recipe_of
from jaxformers.runners.classifier import Classification, Classifier, raw_scores
from jaxformers.runners.embedder import Embedder
from jaxformers.runners.generator import Generator
from jaxformers.runners.reranker import Reranker, rerank_for_protocol
from jaxformers.runners.runner import R, Runner, token_limit
from jaxformers.runners.transcriber import Transcriber
from jaxformers.serving.answers import Info, Prediction, Rank, SparseValue, TeiError
from jaxformers.serving.bodies import Body, Count, Several, as_list, described, unsupported
from jaxformers.serving.catalog import Catalog, tokenizer_of
from jaxformers.serving.openai import Inputs
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Embedding, Get, Post, Work, require_dense
from jaxformers.serving.settings import Settings
from jaxformers.text.tokenizer import codec_of

TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]

TOO_LONG = 422
_ERROR_TYPES = {424: "Backend", 429: "Overloaded", 500: "Backend"}
_POOLINGS = {"first": "cls", "last": "last_token"}


def error_shape(refusal: Refusal) -> TeiError:
    return {"error": refusal.message, "error_type": _ERROR_TYPES.get(refusal.status, "Validation")}


class Cutting(Body):
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right", "left", "Left"] | None = None

    def runner(self, kind: type[R], name: str | None, work: Work) -> R:
        cuts_texts = work.settings.truncate if self.truncate is None else self.truncate
        runner = work.runner(kind, name, cuts_texts=cuts_texts)
        if self.truncation_direction is not None and cuts_texts:
            side = "left" if codec_of(tokenizer_of(runner)).conventions.cuts_left else "right"
            if self.truncation_direction.lower() != side:
                raise unsupported("truncation_direction", f"This model's texts are cut on the {side}.")
        return runner


class EmbedBody(Cutting):
    neutral = {"encoding_format": ("float",), "parameters": ({},)}  # noqa: RUF012

    inputs: Inputs
    model: str | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: Count | None = None


class SparseBody(Cutting):
    inputs: Inputs
    model: str | None = None
    prompt_name: str | None = None


class Sentences(Body):
    source_sentence: str
    sentences: Several[str]


class SimilarityParameters(Cutting):
    prompt_name: str | None = None


class SimilarityBody(Body):
    inputs: Sentences
    model: str | None = None
    parameters: SimilarityParameters | None = None


class RerankBody(Cutting):
    query: str
    texts: Several[str]
    model: str | None = None
    raw_scores: bool | None = None
    return_text: bool | None = None
    top_n: Count | None = None


class PredictParameters(Body):
    top_k: Count | None = None
    candidate_labels: Several[str] | None = None
    hypothesis_template: Annotated[str, Field(max_length=1000)] | None = None
    multi_label: bool | None = None


class PredictBody(Cutting):
    inputs: str | TextOrPair | Several[TextOrPair]
    model: str | None = None
    parameters: PredictParameters | None = None
    raw_scores: bool | None = None


def embed(body: EmbedBody, work: Work) -> Embedding:
    """Text Embeddings Inference: a vector for each input, of unit length unless `normalize` is false."""
    embedder, inputs = body.runner(Embedder, body.model, work), as_list(body.inputs)
    require_dense(embedder)
    work.settings.check_inputs(len(inputs), "inputs")
    options: dict[str, Any] = {
        "prompt_name": body.prompt_name,
        "dimensions": body.dimensions,
        "normalize": body.normalize is not False,
    }
    return Embedding(embedder, inputs, options, lambda vectors: vectors.tolist())


def embed_sparse(body: SparseBody, work: Work) -> Any:
    """Text Embeddings Inference: for each input, the words that SPLADE gives a weight."""
    embedder, inputs = body.runner(Embedder, body.model, work), as_list(body.inputs)
    if not isinstance(kind_of(embedder.model.head), Splade):
        raise Refusal(424, "This model gives no sparse vectors. Name one with a SPLADE recipe.", field="model")
    work.settings.check_inputs(len(inputs), "inputs")
    found = embedder.embed(inputs, prompt_name=body.prompt_name)
    entries = [
        {"index": index, "value": value}
        for index, value in zip(found.indices.tolist(), found.data.tolist(), strict=True)
    ]
    return [entries[start:end] for start, end in itertools.pairwise(found.indptr)]


def similarity(body: SimilarityBody, work: Work) -> Any:
    """Text Embeddings Inference: how close each sentence is to the source, by the model's own measure."""
    parameters = body.parameters or SimilarityParameters()
    embedder = parameters.runner(Embedder, body.model, work)
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    work.settings.check_inputs(len(texts), "inputs")
    if isinstance(kind_of(embedder.model.head), Colbert) and parameters.prompt_name is None:
        query, documents = embedder.embed(texts[:1], prompt_name="query"), embedder.embed(texts[1:])
        return embedder.similarity(query, documents)[0].tolist()
    vectors = embedder.embed(texts, prompt_name=parameters.prompt_name)
    return embedder.similarity(vectors[:1], vectors[1:])[0].tolist()


def rerank(body: RerankBody, work: Work) -> Any:
    """Text Embeddings Inference: the texts' places and scores, best first: a sigmoid, unless `raw_scores`."""
    reranker = body.runner(Reranker, body.model, work)
    work.settings.check_pairs([body.query], body.texts, "texts")
    return [
        {"index": one.index, "score": one.score} | ({"text": body.texts[one.index]} if body.return_text else {})
        for one in rerank_for_protocol(reranker, body.query, body.texts, top_k=body.top_n, raw=bool(body.raw_scores))
    ]


def predict(body: PredictBody, work: Work) -> Any:
    """Text Embeddings Inference: each label's score, best first. Two texts are a pair; a batch is a list of lists."""
    classifier, parameters = body.runner(Classifier, body.model, work), body.parameters or PredictParameters()
    given: list[Any] = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = isinstance(given[0], list)
    rows = given if is_batch else [given]
    work.settings.check_inputs(len(rows), "inputs")
    if labels := parameters.candidate_labels:
        work.settings.check_pairs([row[0] for row in rows], labels, "inputs")
    options = parameters.model_dump(
        include={"candidate_labels", "hypothesis_template", "multi_label"}, exclude_none=True
    )
    if body.raw_scores and options:
        raise unsupported("raw_scores", "The scores of `candidate_labels` come from several passes.")
    classify: Any = functools.partial(raw_scores, classifier) if body.raw_scores else classifier.classify
    results: dict[int, Classification] = {}
    for size in (1, 2):  # A batch may mix single texts with pairs, but a call of the runner may not.
        if places := [place for place, row in enumerate(rows) if len(row) == size]:
            columns = zip(*(rows[place] for place in places), strict=True)
            found: Any = classify(*columns, **options)
            results.update(zip(places, found, strict=True))
    answers = [_predictions(results[place])[: parameters.top_k] for place in range(len(rows))]
    # InferenceClient always sends `parameters`. It expects a batch's answer even for one text, but not for zero-shot.
    return answers if is_batch or (body.parameters is not None and not labels) else answers[0]


def _predictions(result: Classification) -> list[dict[str, Any]]:
    ranked = sorted(result.scores.items(), key=lambda item: -item[1])
    return [{"label": label, "score": score} for label, score in ranked]


def _meant(body: Any) -> str:
    """Which route a body that was sent to `/` is for. The tags hold a bracket, to stay out of messages."""
    fields = body if isinstance(body, dict) else {}
    if "query" in fields:
        return "[rerank]"
    if isinstance(fields.get("inputs"), dict):
        return "[similarity]"
    inputs = fields.get("inputs")
    has_pairs = isinstance(inputs, list) and inputs and isinstance(inputs[0], list) and str in map(type, inputs[0])
    return "[predict]" if has_pairs or fields.get("parameters") or "raw_scores" in fields else "[embed]"


AnyBody = Annotated[
    Annotated[EmbedBody, Tag("[embed]")]
    | Annotated[SimilarityBody, Tag("[similarity]")]
    | Annotated[RerankBody, Tag("[rerank]")]
    | Annotated[PredictBody, Tag("[predict]")],
    Discriminator(_meant),
]
_ANSWERS: dict[type, Callable[[Any, Work], Any]] = {
    EmbedBody: embed,
    SimilarityBody: similarity,
    RerankBody: rerank,
    PredictBody: predict,
}


def root(body: Any, work: Work) -> Any:
    """Text Embeddings Inference: whichever of /embed, /similarity, /rerank and /predict the body and models fit."""
    if isinstance(body, EmbedBody) and _is_for_classifier(body, work.catalog):
        try:
            body = PredictBody.model_validate(body.model_dump(exclude_unset=True))
        except ValidationError as error:
            raise described(error.errors()) from None
    return _ANSWERS[type(body)](body, work)


def _is_for_classifier(body: EmbedBody, catalog: Catalog) -> bool:
    """Bare `inputs` fit both routes, so the models decide. InferenceClient adds empty `parameters` to classify."""
    if body.model is not None and body.model in catalog.names:
        return isinstance(catalog.named(body.model), Classifier)
    return catalog.has(Classifier) and (not catalog.has(Embedder) or "parameters" in (body.model_extra or {}))


def info(catalog: Catalog, settings: Settings) -> Any:
    """Text Embeddings Inference: the first model that is not a language model, and the limits."""
    name, runner = catalog.main_name, catalog.named(catalog.main_name)
    return {
        "model_id": name,
        "model_sha": None,
        "model_dtype": runner.model.dtype,
        "served_model_name": name,
        "model_type": _model_type(runner),
        "max_concurrent_requests": settings.max_requests,
        "max_input_length": token_limit(runner),
        "max_batch_tokens": settings.max_inputs * token_limit(runner),
        "max_batch_requests": None,
        "max_client_batch_size": settings.max_inputs,
        "auto_truncate": settings.truncate and not isinstance(runner, Generator),
        "tokenization_workers": settings.max_requests,
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


def _model_type(runner: Runner) -> dict[str, Any]:
    if isinstance(runner, Generator | Transcriber):
        return {"generator": {}}
    if isinstance(runner, Embedder):
        recipe = recipe_of(runner.model.head)
        if recipe is not None and recipe.kind is not None:
            return {"embedding": {"pooling": "splade" if isinstance(recipe.kind, Splade) else None}}
        return {"embedding": {"pooling": recipe and "+".join(_POOLINGS.get(how, how) for how in recipe.poolings)}}
    names = dict(enumerate(runner.model.config.labels[: 1 if isinstance(runner, Reranker) else None]))
    labels = {"id2label": names, "label2id": {label: index for index, label in names.items()}}
    return {"reranker" if isinstance(runner, Reranker) else "classifier": labels}


_VECTORS, _PREDICTIONS = list[list[float]], list[Prediction] | list[list[Prediction]]
ROUTES: list[Get | Post] = [
    Post("/embed", EmbedBody, embed, _VECTORS, error_shape, TOO_LONG, is_gathered=True),
    Post("/embed_sparse", SparseBody, embed_sparse, list[list[SparseValue]], error_shape, TOO_LONG),
    Post("/", AnyBody, root, _VECTORS | list[float] | list[Rank] | _PREDICTIONS, error_shape, TOO_LONG),
    Post("/rerank", RerankBody, rerank, list[Rank], error_shape, TOO_LONG),
    Post("/predict", PredictBody, predict, _PREDICTIONS, error_shape, TOO_LONG),
    Post("/similarity", SimilarityBody, similarity, list[float], error_shape, TOO_LONG),
    Get("/info", info, Info, error_shape),
]
