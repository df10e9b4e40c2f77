"""Reranking as Cohere's and Jina's clients ask for it. One answer has the fields of both."""

import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict

from jaxformers.runners.reranker import Reranker, rerank_for_protocol
from jaxformers.runners.runner import token_limit
from jaxformers.serving.answers import CohereError, Reranking
from jaxformers.serving.bodies import Body, Count, Several
from jaxformers.serving.catalog import tokenizer_of
from jaxformers.serving.refusals import Refusal
from jaxformers.serving.routes import Post, Work
from jaxformers.text.tokenizer import codec_of

_CHARACTERS_A_TOKEN = 128  # More than any word that a vocabulary spells.


def error_shape(refusal: Refusal) -> CohereError:
    """Cohere's clients read `message`, and Jina's `detail`."""
    return {"message": refusal.message, "detail": refusal.message}


class Document(BaseModel):
    """Only the text is ranked. Any other field is returned as it came."""

    model_config = ConfigDict(strict=True, extra="allow")

    text: str


class DocumentsBody(Body):
    harmless = frozenset({"priority"})
    neutral = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "truncation": (True,)}  # noqa: RUF012

    query: str
    documents: Several[str | Document]
    model: str | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Count | None = None


def rerank_v1(body: DocumentsBody, work: Work) -> Any:
    """Cohere and Jina: the documents with their places and scores, best first."""
    return _rerank(body, work, "1", returns_documents=body.return_documents is not False)


def rerank_v2(body: DocumentsBody, work: Work) -> Any:
    """Cohere: the documents' places and scores, best first."""
    return _rerank(body, work, "2", returns_documents=bool(body.return_documents))


def _rerank(body: DocumentsBody, work: Work, version: str, returns_documents: bool) -> Any:
    reranker = work.runner(Reranker, body.model)
    texts = [one if isinstance(one, str) else one.text for one in body.documents]
    work.settings.check_pairs([body.query], texts, "documents")
    if body.max_tokens_per_doc is not None and body.max_tokens_per_doc < token_limit(reranker):
        texts = [_start(text, body.max_tokens_per_doc, reranker, work) for text in texts]
    results = []
    for one in rerank_for_protocol(reranker, body.query, texts, top_k=body.top_n):
        result: dict[str, Any] = {"index": one.index, "relevance_score": one.score}
        if returns_documents:
            document = body.documents[one.index]
            result["document"] = {"text": document} if isinstance(document, str) else document.model_dump()
        results.append(result)
    return {
        "id": str(uuid.uuid4()),
        "model": work.model_name,
        "results": results,
        "meta": {"api_version": {"version": version}, "tokens": {"input_tokens": work.tokens_read}},
        "usage": {"total_tokens": work.tokens_read},
    }


def _start(text: str, tokens: int, reranker: Reranker, work: Work) -> str:
    """`text`, up to the end of its first so many tokens."""
    work.check()
    text = text[: _CHARACTERS_A_TOKEN * tokens]  # Aligning megabytes would hold the interpreter for seconds.
    spans = codec_of(tokenizer_of(reranker)).aligner.spans(text)
    return text if len(spans) <= tokens else text[: spans[tokens - 1][1]]


ROUTES = [
    Post("/v1/rerank", DocumentsBody, rerank_v1, Reranking, error_shape),
    Post("/v2/rerank", DocumentsBody, rerank_v2, Reranking, error_shape),
]
